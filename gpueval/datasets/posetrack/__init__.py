"""PoseTrack's files, in the forms of all three years."""
