"""Batched tensor operations. Each runs a Triton kernel or its torch twin, as `backend` decides."""

from gpueval.ops.anchors import anchors_3d, decode_3d
from gpueval.ops.boxes import box_iou
from gpueval.ops.nms import batched_nms
from gpueval.ops.rotated import iou_3d, rotated_iou, rotated_nms
from gpueval.ops.ssd import ssd_decode, ssd_detect, ssd_priors

__all__ = [
    "anchors_3d",
    "batched_nms",
    "box_iou",
    "decode_3d",
    "iou_3d",
    "rotated_iou",
    "rotated_nms",
    "ssd_decode",
    "ssd_detect",
    "ssd_priors",
]
