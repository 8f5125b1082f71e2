"""Stand-ins with the signatures of the functions that gpueval replaces."""

from gpueval.compat.kitti import get_label_annos, get_official_eval_result
from gpueval.compat.voc import voc_eval

__all__ = ["get_label_annos", "get_official_eval_result", "voc_eval"]
