"""Batched tensor operations. Each runs a Triton kernel or its torch twin, as `backend` decides."""

from gpueval.ops.decoding import anchors_3d, decode_3d, ssd_decode, ssd_detect, ssd_priors
from gpueval.ops.iou import box_iou
from gpueval.ops.masks import mask_iou
from gpueval.ops.nms import batched_nms
from gpueval.ops.polygons import polygon_iou
from gpueval.ops.rotated import iou_3d, rotated_iou, rotated_nms

__all__ = [
    "anchors_3d",
    "batched_nms",
    "box_iou",
    "decode_3d",
    "iou_3d",
    "mask_iou",
    "polygon_iou",
    "rotated_iou",
    "rotated_nms",
    "ssd_decode",
    "ssd_detect",
    "ssd_priors",
]
