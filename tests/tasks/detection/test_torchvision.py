"""torchvision's detectors give the detections of a plain loop over the same batches."""

import pytest
import torch

from tests.photographs import as_records, assert_same
from tests.tasks.detection.networks import torchvision_detector


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("name", "benchmark", "key"),
    [
        ("FasterRCNN", "coco", "bbox"),
        ("RetinaNet", "coco", "bbox"),
        ("MaskRCNN", "coco-segm", "segmentation"),
        ("KeypointRCNN", "coco-keypoints", "keypoints"),
    ],
)
@torch.no_grad()
def test_the_detections_are_its_own(photographs, name, benchmark, key, batch_size):
    model = torchvision_detector(name)
    images = [torch.from_numpy(picture).permute(2, 0, 1) / 255 for picture in photographs.pictures()]
    theirs = [own for first in range(0, len(images), batch_size) for own in model(images[first : first + batch_size])]
    theirs = [own | {"masks": own["masks"][:, 0] > 0.5} if "masks" in own else own for own in theirs]
    assert_same(photographs.detections(model, benchmark, batch_size=batch_size), as_records(theirs, first_label=1), key)
