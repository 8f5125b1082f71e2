"""Pascal VOC's folders and result files."""
