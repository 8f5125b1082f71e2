"""Batched tensor operations. Each runs a Triton kernel or its torch twin, as `backend` decides."""

from gpueval.ops.boxes import box_iou
from gpueval.ops.nms import batched_nms
from gpueval.ops.ssd import ssd_decode, ssd_detect, ssd_priors

__all__ = ["batched_nms", "box_iou", "ssd_decode", "ssd_detect", "ssd_priors"]
