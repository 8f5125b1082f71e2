"""KITTI object detection: bbox, bev, 3d and aos."""
