"""Multi-person poses and their tracks in video."""
