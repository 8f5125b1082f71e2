"""A stand-in for pysot's tools/eval.py: `python -m gpueval.compat.pysot_eval -p results -d VOT2018`."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from gpueval.catalog import find_benchmark, known_benchmarks
from gpueval.datasets.split import find_root, judge_size
from gpueval.datasets.tracking.videos import entries
from gpueval.engine.devices import scoring_device
from gpueval.engine.session import Session
from gpueval.errors import DataError, GpuevalError, require_choice
from gpueval.options import Settings
from gpueval.pipeline import Pipeline
from gpueval.report.tables import Page
from gpueval.structures.scores import Layout
from gpueval.tasks.tracking.options import Tracking

_DATASETS = {own.name: own.name for own in known_benchmarks() if isinstance(own.task, Tracking)}
_DATASETS |= {"otb2015": "otb100", "cvpr13": "otb2013", "nfs30": "nfs", "nfs240": "nfs", "got-10k": "got10k"}
_ONLY_DESCRIBED = {"uav20l": 20, "uav123_10fps": 123}  # so many other sequences, which pysot's JSON lists
_DATASETS |= dict.fromkeys(_ONLY_DESCRIBED, "uav123")
_COLUMNS = {  # by the start of a benchmark's name
    "otb": {"Success": "success_auc", "Precision": "precision@20"},
    "vot2018-lt": {"Precision": "precision", "Recall": "recall", "F1": "f_score"},
    "vot2020": {"Accuracy": "accuracy", "Robustness": "robustness", "EAO": "eao"},
    "vot": {"Accuracy": "accuracy", "Robustness": "robustness", "Lost Number": "failures", "EAO": "eao"},
    "got10k": {"AO": "ao", "SR 0.5": "success@0.5", "SR 0.75": "success@0.75"},
    "trackingnet": {"Success": "success_auc", "Norm Precision": "norm_precision_auc", "Precision": "precision_auc"},
    "": {"Success": "success_auc", "Norm Precision": "norm_precision@0.2", "Precision": "precision@20"},
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gpueval.compat.pysot_eval", description="Rank trackers' results.")
    parser.add_argument("--tracker_path", "-p", required=True, help="the folder that holds DATASET/TRACKER/")
    parser.add_argument("--dataset", "-d", required=True, help=", ".join(map(str.upper, _DATASETS)))
    parser.add_argument("--tracker_prefix", "-t", default="", help="only the trackers whose names start with this")
    parser.add_argument("--show_video_level", "-s", action="store_true", help="add a row for each video")
    parser.add_argument("--num", "-n", type=int, help="accepted and ignored: one process is enough")
    parser.add_argument("--root", help="the data set (default: ./testing_dataset, $GPUEVAL_DATA, ./data or ~/data)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    try:
        return _rank(parser.parse_args(argv))
    except GpuevalError as error:
        print(f"gpueval: {error}", file=sys.stderr)
        return 2


def _rank(arguments: argparse.Namespace) -> int:
    require_choice("dataset", arguments.dataset.upper(), map(str.upper, _DATASETS))
    benchmark = _DATASETS[arguments.dataset.lower()]
    trackers = _trackers(Path(arguments.tracker_path).expanduser(), arguments.dataset, arguments.tracker_prefix)
    options = {"convention": "pysot", "fps": 240 if arguments.dataset.lower() == "nfs240" else 30}
    pipeline = Pipeline.of(find_benchmark(benchmark), options, options)  # each takes those that it has
    session = Session.on(scoring_device(arguments.device, 0)[0], "auto")
    opened = pipeline.open(Settings(root=_root(arguments.root, arguments.dataset)))
    split, results, notes = opened.value, {}, opened.warnings
    if size := _ONLY_DESCRIBED.get(arguments.dataset.lower()):  # UAV123's own list says nothing of these
        notes = judge_size(split.scored, split.scored, [size], arguments.dataset, "sequences")
    for folder in trackers:
        try:
            found = split.read(folder)
            scores = pipeline.score(split.truth, found.value, session)
        except DataError as error:  # one broken folder should not hide the others' numbers
            print(f"gpueval: {folder.name} is left out. {error}", file=sys.stderr)
        else:
            results[folder.name] = scores.metrics
            notes += [f"{folder.name}: {text}" for text in found.warnings + scores.warnings]
    if results:
        videos = list(map(str, split.ids)) if arguments.show_video_level else []
        columns = next(own for start, own in _COLUMNS.items() if benchmark.startswith(start))
        title = arguments.dataset if arguments.dataset.lower() in _ONLY_DESCRIBED else benchmark
        print(str(_page(f"{title}, {pipeline.protocol.convention} rules", columns, results, videos, notes)).rstrip())
    return 0 if len(results) == len(trackers) else 2


def _root(given: str | None, dataset: str) -> Path | None:
    usual = Path("testing_dataset", dataset)
    root = Path(given).expanduser() if given else usual if usual.is_dir() else None
    if dataset.lower() not in _ONLY_DESCRIBED or (root and root.is_file()):
        return root
    name = f"{dataset}.json"
    return find_root(root, [dataset], lambda folder: (folder / name).is_file(), f"pysot's {name}") / name


def _trackers(path: Path, dataset: str, prefix: str) -> list[Path]:
    folder = next((entry for entry in entries(path) if entry.name.casefold() == dataset.casefold()), path)
    inner = (entry for entry in entries(folder) if entry.is_dir() and entry.name.lower() not in _DATASETS)
    trackers = [entry for entry in inner if entry.name.startswith(prefix)]
    if not trackers:
        raise DataError(f"There is no tracker's folder {path / dataset / prefix}*. Check --tracker_path and -t.")
    return trackers


def _page(
    title: str, columns: dict[str, str], results: dict[str, dict[str, float]], videos: list[str], notes: list[str]
) -> Page:
    def rank(tracker: str) -> float:
        headline = next(iter(results[tracker].values()))
        return math.inf if math.isnan(headline) else -headline

    ranking = sorted(results, key=rank)
    metrics = {f"{tracker}/{name}": value for tracker in ranking for name, value in results[tracker].items()}
    rows = [(tracker, [f"{tracker}/{name}" for name in columns.values()]) for tracker in ranking]
    layouts = [Layout("Tracker name", list(columns), rows, 3, percent=False)]
    by_video = {heading: name for heading, name in columns.items() if name != "eao"}
    for tracker in ranking if videos else []:
        rows = [(video, [f"{tracker}/{name}/{video}" for name in by_video.values()]) for video in videos]
        layouts.append(Layout(tracker, list(by_video), rows, 3, percent=False))
    return Page(title, layouts, metrics, about=[], comparable=True, warnings=notes)


if __name__ == "__main__":
    sys.exit(main())
