"""`exif=True` shows a model the photograph upright."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import gpueval


def bright_box(images):
    def find(image):
        rows, columns = (image.mean(0) > 0.5).nonzero().T
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        return {"boxes": box[None], "scores": torch.ones(1), "labels": torch.ones(1)}

    return list(map(find, images))


def write(folder, orientation, upright):
    pixels, tags = np.zeros((48, 80, 3), np.uint8), Image.Exif()
    pixels[8:24, 8:32], tags[0x0112] = 255, orientation
    Image.fromarray(pixels).save(folder / "1.jpg", exif=tags, quality=100)
    with Image.open(folder / "1.jpg") as stored:
        labelled = (
            (ImageOps.exif_transpose(stored) if upright else stored).convert("L").point(lambda value: value > 127)
        )
    left, top, right, bottom = labelled.getbbox()
    box = {"bbox": [left, top, right - left, bottom - top], "area": 384, "iscrowd": 0}
    content = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": labelled.width, "height": labelled.height}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, **box}],
        "categories": [{"id": 1, "name": "lamp"}],
    }
    (folder / "truth.json").write_text(json.dumps(content))


@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_model_sees_what_was_labelled(tmp_path, orientation, upright):
    write(tmp_path, orientation, upright)
    right, wrong = (
        gpueval.evaluate(bright_box, "coco", root=tmp_path / "truth.json", images=tmp_path, exif=exif, progress=False)
        for exif in (upright, not upright)
    )
    assert right.metrics["AP"] == pytest.approx(1) and "EXIF" not in " ".join(right.warnings)
    assert (wrong.metrics["AP"] < 0.5) == (orientation > 1)
    advice = "Pass exif=True" if upright else "Leave out exif=True"
    assert (advice in " ".join(wrong.warnings)) == (orientation > 4)  # only those change the size
