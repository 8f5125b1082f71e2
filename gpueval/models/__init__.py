"""Adapters for each model family's inputs and outputs, checkpoints, and the networks that gpueval builds."""
