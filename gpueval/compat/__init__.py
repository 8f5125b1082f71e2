"""Stand-ins with the signatures of the functions that gpueval replaces."""

from gpueval.compat.voc import voc_eval

__all__ = ["voc_eval"]
