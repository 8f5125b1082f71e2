"""Stand-ins with the signatures of the functions and classes that gpueval replaces."""

from gpueval.compat.coco_evaluator import CocoEvaluator
from gpueval.compat.cocoeval import COCOeval
from gpueval.compat.kitti import get_label_annos, get_official_eval_result
from gpueval.compat.voc import voc_eval

__all__ = ["COCOeval", "CocoEvaluator", "get_label_annos", "get_official_eval_result", "voc_eval"]
