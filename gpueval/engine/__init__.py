"""Loops over frames, ranks and timing. Nothing here knows a benchmark."""
