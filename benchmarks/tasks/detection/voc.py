"""YOLOv2's 101,139 real detections on the 4,952 images of VOC2007 test. The peer is the per-detection NumPy loop
of the pasted scripts, written from the rules (`benchmarks/peers/voc_loop.py`). In memory, both sides start from
their own parsed form. `evaluate` runs SSD300 with seeded weights over real photographs, from files to number;
the bare loop runs only the forward passes, on batches that are already on the device.
"""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench
from benchmarks.peers import voc_loop
from gpueval.datasets.images import read_rgb
from gpueval.datasets.voc import annotations as voc
from gpueval.datasets.voc import results as voc_results
from gpueval.networks.ssd import SSD300
from gpueval.structures.tables import AnyTable, Detections, Objects
from gpueval.tasks.detection.adapters.ssd import SsdDetector
from gpueval.tasks.detection.options import Hooks
from gpueval.tasks.detection.protocols.voc import VocScorer

_PROTOCOL = VocScorer(voc.CLASSES, eleven_point=True)


def _case(name: str) -> tuple[Path, Path]:
    folder = case_folder("voc") / name
    case = json.loads((folder / "case.json").read_text())
    return voc.find_voc(folder / case["root"], "2007"), folder / case["results"]


def _tables(device: torch.device) -> tuple[Detections, Objects]:
    root, results = _case("voc07-test-yolov2")
    ids = voc.read_split(root, "test")
    objects, _ = voc.read_objects(voc.annotation_paths(root, ids), voc.CLASSES)
    return voc_results.read_results(results, ids, voc.CLASSES, "2007", "test", len(ids)).to(device), objects.to(device)


def scoring(bench: Bench) -> None:
    root, results = _case("voc07-test-yolov2")
    tables = _tables(bench.device)
    parsed = voc_loop.read_truth(root, "test"), voc_loop.read_detections(results, voc.CLASSES)
    bench.race(
        "VOC07 in memory",
        lambda: _PROTOCOL.score(*tables, "auto").metrics["mAP"],
        {"the NumPy loop": lambda: voc_loop.mean_ap(*parsed)},
        agree=1e-12,
        aim=300 if bench.on_gpu else 25,
    )


def files(bench: Bench) -> None:
    root, results = _case("voc07-test-yolov2")

    def loop() -> float:
        return voc_loop.mean_ap(voc_loop.read_truth(root, "test"), voc_loop.read_detections(results, voc.CLASSES))

    bench.race(
        "VOC07 from files",
        lambda: gpueval.score(results, "voc07", root=root, device=bench.device).metrics["mAP"],
        {"the NumPy loop": loop},
        agree=1e-12,
        aim=4,
    )


def checks(bench: Bench) -> None:
    root, results = _case("voc07-test-yolov2")
    bench.checks("VOC07", partial(gpueval.score, results, "voc07", root=root, device=bench.device))


def first_call(bench: Bench) -> None:
    """What one `gpueval score` costs: a new process, which must not pay for starting CUDA or Triton."""
    root, results = _case("voc07-test-yolov2")
    command = [sys.executable, "-m", "gpueval", "score", "voc07", f"--root={root}", f"--results={results}"]
    works = {
        own: partial(subprocess.run, command + flags, check=True, capture_output=True)
        for own, flags in (("default", []), ("cpu", ["--device=cpu"]))
    }
    default, on_cpu = bench.time(works, each=12).values()
    bench.cost("`gpueval score`, a new process", default, "with `--device cpu`", on_cpu, 1.2 if bench.on_gpu else None)


def bootstrap(bench: Bench) -> None:
    root, results = _case("voc07-test-yolov2")

    def score() -> gpueval.Result:
        return gpueval.score(results, "voc07", root=root, device=bench.device)

    result = score()
    works = {"compare": lambda: gpueval.compare(result, result, device=bench.device, progress=False), "score": score}
    ours, theirs = bench.time(works).values()
    bench.cost("`compare`, two results, 1,000 replicates", ours, "one scoring from files", theirs, aim=30)


def scaling(bench: Bench) -> None:
    def tenfold(table: AnyTable) -> AnyTable:
        return table.cat([replace(table, frame=table.frame + 4952 * copy) for copy in range(10)])

    usual = _tables(bench.device)
    large = [tenfold(table) for table in usual]
    bench.scaling("VOC07 in memory", lambda: _PROTOCOL.score(*usual, "auto"), lambda: _PROTOCOL.score(*large, "auto"))


def overhead(bench: Bench) -> None:
    root, _ = _case("voc07-images")
    frames, batch_size = (32, 8) if bench.on_gpu else (4, 4)
    torch.manual_seed(0)
    model = SSD300().eval().to(bench.device)
    detector = SsdDetector(model, Hooks(), "auto")
    paths = [voc.image_path(root, name) for name in voc.read_split(root, "test")[:frames]]
    batches = detector.preprocess([detector.prepare(read_rgb(path))[0].to(bench.device) for path in paths])

    @torch.inference_mode()
    def bare() -> None:
        for batch in batches.split(batch_size):
            model(batch)

    def whole() -> None:
        settings = {"device": bench.device, "limit": frames, "batch_size": batch_size, "num_workers": 0}
        gpueval.evaluate(model, "voc07", root=root, progress=False, **settings)

    ours, theirs = bench.time({"evaluate": whole, "bare": bare}, each=14).values()
    bench.cost(f"`evaluate`, SSD300, {frames} frames", ours, "the bare loop", theirs, 1.05 if bench.on_gpu else 1.1)


MEASUREMENTS = (scoring, first_call, files, checks, bootstrap, scaling, overhead)
