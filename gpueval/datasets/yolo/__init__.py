"""Ultralytics' layout: a YAML file, images, and a text file of labels for each."""
