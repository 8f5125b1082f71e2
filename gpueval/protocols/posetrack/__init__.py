"""The rules of poseval and of the PoseTrack21 kit."""
