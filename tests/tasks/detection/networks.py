"""Small seeded detectors, for the tests of exported ones."""

import torch
import torchvision
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from tests.photographs import NAMES


class TinyYolo(nn.Module):
    """A raw head in the form of YOLOv8 or of YOLOv5, with one convolution for each stride."""

    def __init__(self, version=8):
        super().__init__()
        torch.manual_seed(version)
        self.version, self.width = version, len(NAMES) + (4 if version == 8 else 5)
        shapes = 1 if version == 8 else 3
        self.heads = nn.ModuleList(nn.Conv2d(3, self.width * shapes, stride, stride) for stride in (8, 16, 32))

    def forward(self, images):
        maps = [head(images * 8 - 4).flatten(2).mT.reshape(images.shape[0], -1, self.width) for head in self.heads]
        rows = torch.cat(maps, 1)
        rows = torch.cat([rows[..., :4].sigmoid() * images.shape[3], (rows[..., 4:] * 2 - 4).sigmoid()], 2)
        return rows.mT if self.version == 8 else rows


def torchvision_detector(name):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 16, 16), nn.ReLU())
    backbone.out_channels = 32
    settings = {"min_size": 128, "max_size": 192, "num_classes": len(NAMES) + 1}
    anchors, pool = AnchorGenerator(((32, 64),), ((1.0,),)), torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2)
    if name == "RetinaNet":
        settings |= {"anchor_generator": anchors, "score_thresh": 0.0, "detections_per_img": 20}
    else:
        settings |= {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_detections_per_img": 20}
    if name == "MaskRCNN":
        settings |= {"mask_roi_pool": torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2)}
    if name == "KeypointRCNN":
        heads = {"keypoint_head": nn.Identity(), "keypoint_predictor": nn.Conv2d(32, 17, 1)}
        settings |= heads | {"keypoint_roi_pool": torchvision.ops.MultiScaleRoIAlign(["0"], 8, 2)}
    model = getattr(torchvision.models.detection, name)(backbone, **settings).eval()
    if name == "RetinaNet":
        model.head.classification_head.cls_logits.bias.data[:: len(NAMES) + 1] = -50  # label 0 is no class
        model.head.classification_head.cls_logits.weight.data *= 20_000  # or all scores are alike
    return model
