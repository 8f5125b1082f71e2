"""The ground truth and the result files of OTB and VOT."""
