"""`evaluate` from image files to AP, against the toolkit's own loop followed by pycocotools. The images are real
VOC2007 photographs with their objects, and both sides must give the same AP. DETR is `facebook/detr-resnet-50` on 8 of
them; its loop takes one image at a time, since padding changes its output. The YOLO is a YOLO11n with seeded weights at
640 pixels, on 32 photographs four times over, against `val` with `save_json` at its default batch size. `val` leaves
torch one thread fewer than there are cores, which then holds for both sides.
"""

import contextlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch
from xml.etree import ElementTree

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench

_COCO_NAMES = {"aeroplane": "airplane", "diningtable": "dining table", "motorbike": "motorcycle", "sofa": "couch"}
_COCO_NAMES |= {"pottedplant": "potted plant", "tvmonitor": "tv"}


def _lay_out(folder: Path, count: int, names: Mapping[int, str]) -> Path:
    """The photographs with COCO's annotations and Ultralytics' labels. An object of no known name is of class 1."""
    source, ids = case_folder("voc") / "voc07-images/VOCdevkit/VOC2007", {name: own for own, name in names.items()}
    paths, images, objects = sorted((source / "JPEGImages").iterdir()), [], []
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(1, count + 1):
        path = paths[(number - 1) % len(paths)]
        (width, height), lines = Image.open(shutil.copyfile(path, folder / f"images/{number}.jpg")).size, []
        images.append({"id": number, "file_name": f"{number}.jpg", "width": width, "height": height})
        for own in ElementTree.parse(source / "Annotations" / f"{path.stem}.xml").findall("object"):
            x, y, right, bottom = (float(own.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax"))
            w, h, label = right - x, bottom - y, ids.get(_COCO_NAMES.get(name := own.findtext("name", ""), name), 1)
            box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
            objects.append({"id": len(objects) + 1, "image_id": number, "category_id": label, **box})
            lines.append(f"{label - 1} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n")
        (folder / f"labels/{number}.txt").write_text("".join(lines))
    categories = [{"id": own, "name": name} for name, own in ids.items()]
    (truth := folder / "truth.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    return truth


def _pycocotools(truth: Path, results: Any) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        index = COCO(truth)
        evaluation = COCOeval(index, index.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def _race(bench: Bench, work: str, model: Any, truth: Path, against: str, theirs: Any, **options: Any) -> None:
    def ours() -> float:
        places = {"root": truth, "images": truth.with_name("images")}
        return gpueval.evaluate(model, "coco", device=bench.device, progress=False, **places, **options).metrics["AP"]

    own, other = bench.time({"ours": ours, against: theirs}, agree=1e-4, each=60).values()
    bench.cost(work, own, f"{against}, then pycocotools", other, aim=1)


def detr(bench: Bench) -> None:
    if not (transformers := bench.peer("transformers")):
        return
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").to(bench.device)
    processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
    with tempfile.TemporaryDirectory() as folder:
        truth = _lay_out(Path(folder), 8, {own: name for own, name in model.config.id2label.items() if name != "N/A"})

        @torch.no_grad()
        def loop() -> float:
            records = []
            for path in truth.with_name("images").iterdir():
                image = Image.open(path).convert("RGB")
                output = model(**processor(image, return_tensors="pt").to(bench.device))
                (found,) = processor.post_process_object_detection(output, 0, [image.size[::-1]])
                found["boxes"][:, 2:] -= found["boxes"][:, :2]
                rows = zip(*(found[key].tolist() for key in ("labels", "boxes", "scores")), strict=True)
                records += [{"image_id": int(path.stem), "category_id": c, "bbox": b, "score": s} for c, b, s in rows]
            return _pycocotools(truth, records)

        _race(bench, "DETR", model, truth, "its processor in a loop", loop, processor=processor)


def yolo(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
        with patch.dict(os.environ, quiet, YOLO_CONFIG_DIR=scratch):
            if not (ultralytics := bench.peer("ultralytics")):
                return
        torch.manual_seed(0)
        folder, network = Path(scratch), ultralytics.YOLO("yolo11n.yaml").model
        network.names = {label: f"class {label}" for label in range(80)}
        for head in network.model[-1].cv3:  # so that, as with trained weights, some hundred boxes pass the threshold
            head[-1].bias.data.copy_(
                torch.linspace(-12, -6.8, 80) if head is network.model[-1].cv3[-1] else torch.tensor(-12)
            )
        torch.save({"model": network.eval(), "train_args": {"imgsz": 640, "task": "detect"}}, folder / "best.pt")
        truth = _lay_out(folder, 128, {label + 1: name for label, name in network.names.items()})
        (data := folder / "data.yaml").write_text(
            json.dumps({"train": "images", "val": "images", "names": [*network.names.values()]})
        )
        model, own = ultralytics.YOLO(folder / "best.pt"), {"project": folder, "exist_ok": True, "plots": False}

        def val() -> float:
            with patch("ultralytics.data.utils.check_font"):  # a download
                ultralytics.YOLO(folder / "best.pt").val(data=data, save_json=True, device=bench.device, **own)
            return _pycocotools(truth, str(folder / "val/predictions.json"))

        _race(bench, "YOLO11n", model, truth, "`val`", val)


MEASUREMENTS = (detr, yolo)
