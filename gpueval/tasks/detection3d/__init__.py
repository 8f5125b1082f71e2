"""3D boxes from point clouds and images."""
