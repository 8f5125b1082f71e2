"""Instruments that show on a CPU how code would behave on a GPU."""

from benchmarks.counting import counted


def work_done(function):
    """How many torch operations, host reads, uploads and kernel launches a call makes."""
    with counted() as counts:
        function()
    return {kind: counts[kind] for kind in ("operations", "host reads", "uploads", "launches")}
