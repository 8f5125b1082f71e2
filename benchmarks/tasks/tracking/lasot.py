"""DiMP-50's real results on LaSOT's test set (685,360 frames), from files to number. got10k's release has no LaSOT, so
its OTB report runs on these files, without images or plots; it ignores absence and has no normalised precision. pysot
runs from the checkout in $GPUEVAL_TOOLKITS, on its JSON file, and computes all three curves in one process.
"""

import importlib
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench, scratch_folder
from gpueval.datasets.tracking.layouts import lasot


def _score(bench: Bench, **options: Any) -> gpueval.Result:
    case = case_folder("more/longtracks") / "lasot-dimp50"
    return gpueval.score(case / "results" / "DiMP50", "lasot", root=case / "annos", device=bench.device, **options)


def files(bench: Bench) -> None:
    case, peers = case_folder("more/longtracks") / "lasot-dimp50", dict[str, Callable[[], float]]()
    with scratch_folder() as scratch:
        (scratch / "DiMP50").mkdir()
        for path in (case / "results" / "DiMP50").iterdir():  # both read only commas
            (scratch / "DiMP50" / path.name).write_text(path.read_text().replace("\t", ","))
        if bench.peer("toolkit.evaluation", "pysot"):
            _describe(case / "annos", scratch / "LaSOT.json")
            peers["pysot"] = partial(_pysot, scratch)
        if got10k := bench.peer("got10k.experiments"):
            peers["got10k, two of the curves"] = partial(_got10k, got10k, case / "annos", scratch)
        timings = bench.time({"gpueval": lambda: _score(bench).metrics["success_auc"], **peers}, agree=2e-3)
    for name in peers:
        bench.speedup("LaSOT from files", timings["gpueval"], name, timings[name], 5 if name == "pysot" else None)


def _describe(annos: Path, path: Path) -> None:
    content = {}
    for name, read in lasot(annos, "lasot").items():
        video = read()
        boxes, images = video.truth.region[:, :4].astype(int).tolist(), range(1, len(video) + 1)
        assert video.absent is not None
        content[name] = {"video_dir": name, "init_rect": boxes[0], "gt_rect": boxes, "attr": video.attributes}
        content[name] |= {
            "img_names": [f"{name}/img/{n:08}.jpg" for n in images],
            "absent": (1 - video.absent).tolist(),
        }
    path.write_text(json.dumps(content))


def _pysot(folder: Path) -> float:
    with mock.patch("cv2.imread", lambda path: np.zeros((1, 1))), mock.patch("sys.stderr", sys.stdout):
        dataset = importlib.import_module("toolkit.datasets").LaSOTDataset("LaSOT", str(folder))
    dataset.set_tracker(str(folder), ["DiMP50"])
    evaluator = importlib.import_module("toolkit.evaluation").OPEBenchmark(dataset)
    evaluator.eval_precision()
    evaluator.eval_norm_precision()
    return float(np.mean(list(evaluator.eval_success()["DiMP50"].values())))


def _got10k(experiments: Any, annos: Path, folder: Path) -> float:
    class Sequences(list[Any]):
        seq_names = sorted(path.stem for path in annos.glob("*.txt"))

    experiment = object.__new__(experiments.ExperimentOTB)  # its constructor would download OTB
    dataset = Sequences((None, np.loadtxt(annos / f"{name}.txt", delimiter=",")) for name in Sequences.seq_names)
    vars(experiment).update(dataset=dataset, result_dir=str(folder), report_dir=str(folder / "reports"))
    vars(experiment).update(nbins_iou=21, nbins_ce=51, plot_curves=lambda names: None)
    return float(experiment.report(["DiMP50"])["DiMP50"]["overall"]["success_score"])


def sizes(bench: Bench) -> None:
    bench.memory("LaSOT from files", partial(_score, bench), aim_gb=1)
    bench.checks("LaSOT", partial(_score, bench))
    with scratch_folder() as scratch:
        _score(bench, save=scratch)
        saved = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    bench.add("LaSOT's saved result and report", "", "", "", saved / 1e6, "MB", 30)


MEASUREMENTS = (sizes, files)
