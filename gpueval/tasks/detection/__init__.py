"""Boxes, masks and keypoints in single images."""
