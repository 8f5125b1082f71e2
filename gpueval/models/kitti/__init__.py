"""What 3D detectors take and return."""
