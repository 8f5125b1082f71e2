"""COCO's JSON, and any data set in it."""
