"""poseval's evaluate.py: `python -m gpueval.compat.poseval --groundTruth GT --predictions DIR -e -t`."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from gpueval.catalog import find_benchmark
from gpueval.datasets.posetrack.split import PoseTrackSplit
from gpueval.errors import DataError, GpuevalError
from gpueval.files import require_writable, write_file
from gpueval.options import Settings
from gpueval.pipeline import Pipeline
from gpueval.structures.joints import GROUPS, JOINTS
from gpueval.structures.scores import Departure
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol


@dataclass(frozen=True)
class _Task:
    name: str
    caption: str
    heading: str
    columns: list[str]
    saved: dict[str, str]  # each key of poseval's file, and its metric


# Scripts read these tables, so they have poseval's every space.
_GROUPS = "".join(f"& {group:5}" for group in GROUPS)
_ESTIMATION = _Task(
    "AP",
    "Average Precision (AP) metric:",
    _GROUPS + r"& Total\\",
    [*(f"AP/{group}" for group in GROUPS), "mAP"],
    {"ap": "AP", "pre": "pose_precision", "rec": "pose_recall"},
)
_TRACKING = _Task(
    "MOT",
    "Multiple Object Tracking (MOT) metrics:",
    "& MOTA " * 8 + "& MOTP & Prec & Rec  \\\\\n" + _GROUPS + "& Total" * 4 + r"\\",
    [*(f"MOTA/{group}" for group in GROUPS), "MOTA", "MOTP", "precision", "recall"],
    {"mota": "MOTA", "motp": "MOTP", "pre": "precision", "rec": "recall"},
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gpueval.compat.poseval", description="Score as poseval does.")
    parser.add_argument("-g", "--groundTruth", required=True, metavar="DIR", help="a file for each sequence")
    parser.add_argument("-p", "--predictions", required=True, metavar="DIR", help="files of the same names")
    parser.add_argument("-e", "--evalPoseEstimation", action="store_true", help="print and save AP")
    parser.add_argument("-t", "--evalPoseTracking", action="store_true", help="print and save MOTA")
    parser.add_argument("-s", "--saveEvalPerSequence", action="store_true", help="save each sequence's numbers too")
    parser.add_argument("-o", "--outputDir", default="out", metavar="DIR", help="default: ./out")
    flags = parser.parse_args(argv)
    tasks = [_ESTIMATION] * flags.evalPoseEstimation + [_TRACKING] * flags.evalPoseTracking
    if not tasks:
        parser.error("pass --evalPoseEstimation, --evalPoseTracking or both")
    try:
        _evaluate(flags.groundTruth, flags.predictions, tasks, Path(flags.outputDir), flags.saveEvalPerSequence)
    except GpuevalError as error:
        print(f"gpueval: {error}", file=sys.stderr)
        return 2
    return 0


def _evaluate(root: str, predictions: str, tasks: list[_Task], folder: Path, per_sequence: bool) -> None:
    pipeline, tracking = Pipeline.of(find_benchmark("posetrack18"), {}, ()), _TRACKING in tasks
    split = cast(PoseTrackSplit, pipeline.open(Settings(root=root)).value)
    measure = partial(cast(PoseTrackProtocol, pipeline.protocol).measure, backend="auto", tracking=tracking)
    found, truth = split.read(predictions), split.truth.rows
    require_writable(folder := folder.expanduser())
    print(f"# gt frames  : {split.frames}\n# pred frames: {split.frames}")
    scores = measure(poses := found.value, truth)
    for text in split.warnings + found.warnings + scores.warnings:
        if not isinstance(text, Departure):  # the year is not known
            print(f"Warning: {text}", file=sys.stderr)

    by_name = {"total": scores.metrics}
    for sequence, name in enumerate(split.data.sequences if per_sequence else ()):
        own = truth.frames.sequence == sequence
        by_name[name] = measure(poses.where(own[poses.frame]), truth.only(own)).metrics
    for task in tasks:
        if task.columns[0] not in scores.metrics:
            raise DataError("--evalPoseTracking needs a track_id for every person.")
        for name, metrics in by_name.items():
            write_file(folder / f"{name}_{task.name}_metrics.json", _saved(task, metrics))
        row = "".join(f"&{scores.metrics[name] * 100:5.1f} " for name in task.columns)
        print(task.caption, task.heading, row + r"\\", sep="\n")


def _saved(task: _Task, metrics: Mapping[str, float]) -> str:
    """Percentages for the joints and then the total."""
    lists = {
        key: [100 * metrics[own] for own in (*(f"{name}/{joint}" for joint in JOINTS), "mAP" if name == "AP" else name)]
        for key, name in task.saved.items()
    }
    return json.dumps({**lists, "names": dict(enumerate([*JOINTS, "total"]))})


if __name__ == "__main__":
    sys.exit(main())
