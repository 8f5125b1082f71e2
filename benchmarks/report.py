"""What follows scoring: saving with the report, comparing, and the rows. The data is that of the coco, lvis and voc
families. The second COCO result has the first one's boxes with noisy scores of three decimals, so that many tie. The
large VOC07 result repeats each of YOLOv2's detections ten times, since a low score threshold gives about a million.
"""

import json
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench, scratch_folder
from benchmarks.peers import coco_data, lvis_data

_LVIS_IMAGES = 19_809


@cache
def _coco_files() -> TemporaryDirectory[str]:
    (truth, rows), folder = coco_data.scene(5000), TemporaryDirectory()
    noisy = rows.copy()
    noisy[:, 5] = (rows[:, 5] * np.random.default_rng(0).uniform(0.7, 1, len(rows))).round(3)
    for name, content in {"truth": truth, "a": coco_data.as_records(rows), "b": coco_data.as_records(noisy)}.items():
        Path(folder.name, f"{name}.json").write_bytes(msgspec.json.encode(content))
    return folder


def coco(bench: Bench) -> None:
    folder = Path(_coco_files().name)
    a, b = (partial(gpueval.score, folder / f"{n}.json", "coco", root=folder / "truth.json") for n in "ab")
    one, other = a(device=bench.device), b(device=bench.device)
    some = one.to_pandas("frame").frame[:1000]
    works = {
        "scoring": partial(a, device=bench.device),
        "`save`": partial(one.save, folder / "saved"),
        "`compare`, two results, 1,000 draws": partial(
            gpueval.compare, one, other, device=bench.device, progress=False
        ),
        '`to_pandas("detection")`': partial(one.to_pandas, "detection"),
        "`at()`": one.at,
        "`subset` of 1,000 images": partial(one.subset, some),
    }
    (_, scoring), *timings = bench.time(works, each=25).items()
    for work, timing in timings:
        bench.cost(f"COCO val, {work}", timing, "one scoring from files", scoring)


def lvis(bench: Bench) -> None:
    with scratch_folder() as folder:
        annotations, results = folder / "lvis_v1_val.json", folder / "results.json"
        lvis_data.write_scene(annotations, results, _LVIS_IMAGES)
        score = partial(gpueval.score, results, "lvis", root=annotations, device=bench.device)
        bench.memory("LVIS val, scoring from files", score, 3)
        bench.memory("LVIS val, `save`", save := partial(score().save, folder / "saved"), 1.5)
        saving, scoring = bench.time({"save": save, "score": score}).values()
        bench.cost("LVIS val, `save`", saving, "one scoring from files", scoring)
        _size(bench, "LVIS val", folder / "saved")


def voc(bench: Bench) -> None:
    case = case_folder("voc") / "voc07-test-yolov2"
    places = json.loads((case / "case.json").read_text())
    with scratch_folder() as folder:
        for path in (case / places["results"]).rglob("*.txt"):
            (folder / path.name).write_text(path.read_text() * 10)
        gpueval.score(folder, "voc07", root=case / places["root"], device=bench.device, save=folder / "saved")
        _size(bench, "VOC07, a million detections", folder / "saved")


def _size(bench: Bench, work: str, folder: Path) -> None:
    for name, aim in (("result.json", 1), ("evidence.npz", None)):
        bench.add(f"{work}, `{name}`", "", "", "", (folder / name).stat().st_size / 1e6, "MB", aim)


MEASUREMENTS = (coco, lvis, voc)
