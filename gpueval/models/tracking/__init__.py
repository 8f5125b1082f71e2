"""Single-object trackers: the interfaces that gpueval drives, and SiamRPN."""
