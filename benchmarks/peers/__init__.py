"""What gpueval is timed against, where no package holds it: plain code written from the rules."""
