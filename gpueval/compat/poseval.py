"""poseval's functions, and its evaluate.py: `python -m gpueval.compat.poseval -g GT -p PREDICTIONS -e -t`."""

import argparse
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpueval.catalog import find_benchmark
from gpueval.datasets import matlab
from gpueval.datasets.posetrack import schema
from gpueval.datasets.posetrack.annotations import Sequences, join_sequences
from gpueval.datasets.posetrack.documents import as_pose_file
from gpueval.datasets.posetrack.results import annorect, require_distinct_tracks
from gpueval.datasets.posetrack.split import PoseTrackSplit
from gpueval.default_device import shielded
from gpueval.errors import DataError, GpuevalError, GpuevalWarning, OptionError
from gpueval.files import PathLike, require_writable, write_file
from gpueval.options import Settings
from gpueval.pipeline import Pipeline
from gpueval.structures.joints import COUNT, GROUPS, JOINTS, Skeleton
from gpueval.structures.poses import NO_TRACK, Poses
from gpueval.structures.scores import Departure, Floats, Noted
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol
from gpueval.tasks.pose.protocols.posetrack.scene import Scene

__all__ = ["Joint", "evaluateAP", "evaluateTracking", "getCum", "load_data_dir", "mat2json", "printTable"]

Frames = Sequence[Mapping[str, Any]]  # entries of a 2017 annolist
Percentages = dict[str, Floats]  # for each joint, and then the total


@dataclass(frozen=True)
class _Task:
    name: str
    caption: str
    saved: dict[str, str]  # each key of poseval's file, and its metric


_ESTIMATION = _Task("AP", "Average Precision (AP) metric:", {"ap": "AP", "pre": "pose_precision", "rec": "pose_recall"})
_TRACKING = _Task(
    "MOT",
    "Multiple Object Tracking (MOT) metrics:",
    {"mota": "MOTA", "motp": "MOTP", "pre": "precision", "rec": "recall"},
)
# Scripts read these tables, so they have poseval's every space.
_GROUPS = "".join(f"& {group:5}" for group in GROUPS)
_AP_HEADING = _GROUPS + r"& Total\\"
_MOT_HEADING = "& MOTA " * 8 + "& MOTP & Prec & Rec  \\\\\n" + _GROUPS + "& Total" * 4 + r"\\"


class Joint:
    """The joints' ids: `count`, one attribute for each, such as `head_top`, and `name` and `symmetric_joint` by id."""

    def __init__(self) -> None:
        self.count, self.name = COUNT, dict(enumerate(JOINTS))
        mirrored = enumerate(Skeleton(JOINTS).mirrored)
        self.symmetric_joint = {joint: -1 if other == joint else other for joint, other in mirrored}
        vars(self).update({name: joint for joint, name in self.name.items()})


@shielded()
@schema.collector_paused()
def load_data_dir(argv: Sequence[PathLike]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The labelled frames of ["", ground truth's folder, predictions' folder], without the joints that are ignored."""
    if isinstance(argv, str) or len(argv) < 3:
        raise OptionError(f"load_data_dir takes ['', ground truth's folder, predictions' folder], not {argv!r:.100}.")
    read = _read(argv[1], argv[2])
    _warn(read.warnings, 5)
    split, poses = read.value
    view = (scene := Scene.measure(poses, split.data.truth, "auto")).view(kit=False)
    data, frames, sides = split.data, view.frames.nonzero()[:, 0].tolist(), []
    for side, kept in ((scene.people, view.truth.people), (scene.poses, view.poses.people)):
        rects, own = defaultdict(list), side.where(kept)
        heads = data.truth.people.head[kept].tolist() if side is scene.people else [()] * len(own)
        for frame, track, pose, head in zip(
            own.frame.tolist(), own.track.tolist(), own.points.tolist(), heads, strict=True
        ):
            corners = {key: [value] for key, value in zip(("x1", "y1", "x2", "y2"), head, strict=False)}
            rects[frame].append(annorect(pose, None if track == NO_TRACK else track) | corners)
        sides.append([{"image": [{"name": data.truth.names[frame]}], "annorect": rects[frame]} for frame in frames])
    numbers = data.truth.frames.sequence[frames].tolist()
    return [
        own | {"seq_id": n, "seq_name": data.sequences[n]} for own, n in zip(sides[0], numbers, strict=True)
    ], sides[1]


@shielded()
def evaluateAP(
    gtFramesAll: Frames,
    prFramesAll: Frames,
    outputDir: PathLike | None = None,
    bSaveAll: bool = True,
    bSaveSeq: bool = False,
) -> tuple[Floats, Floats, Floats]:
    """AP, precision and recall in percent, each [16, 1]: the 15 joints and their mean."""
    found = _measure(*_tables(gtFramesAll, prFramesAll), [_ESTIMATION], outputDir, bSaveAll, bSaveSeq)
    _warn(found.warnings)
    ap, precision, recall = (values[:, None] for values in found.value[0].values())
    return ap, precision, recall


@shielded()
def evaluateTracking(
    gtFramesAll: Frames,
    prFramesAll: Frames,
    outputDir: PathLike | None = None,
    saveAll: bool = True,
    saveSeq: bool = False,
) -> Percentages:
    """`mota`, `motp`, `pre` and `rec` in percent, each [1, 16]: the 15 joints and their mean."""
    found = _measure(*_tables(gtFramesAll, prFramesAll), [_TRACKING], outputDir, saveAll, saveSeq)
    _warn(found.warnings)
    return {key: values[None] for key, values in found.value[0].items()}


def getCum(vals: Floats) -> list[float]:
    """From a column of the 15 joints and some totals, the means of the 7 groups and those totals."""
    return [*(vals[members, 0].mean() for members in GROUPS.values()), *vals[COUNT:, 0]]


def printTable(vals: Floats, motHeader: bool = False) -> tuple[str, str]:
    """Prints `getCum`'s values as a row of LaTeX under its heading, and returns both."""
    heading = (_MOT_HEADING if motHeader else _AP_HEADING) + "\n"
    row = "".join(f"&{value:5.1f} " for value in getCum(vals)) + "\\\\\n"
    print(heading + row, end="")
    return heading, row


@matlab.one_reader()
def mat2json(dataDir: PathLike) -> None:
    """Writes NAME.json beside each NAME.mat of the folder. Nothing is written unless all can be read."""
    folder, texts = Path(dataDir).expanduser(), {}
    for path in sorted(folder.glob("[!.]*.[mM][aA][tT]")):
        if not (content := schema.read_matlab(path)):
            raise DataError(f"{path} has no variable `annolist`. Move it out of the folder.")
        as_pose_file(content, None, str(path))
        texts[path.with_suffix(".json")] = json.dumps(_with_integers(content))
    if not texts:
        raise DataError(f"There is no .mat file in {folder}. Pass the folder that has one for each sequence.")
    for path, text in texts.items():
        write_file(path, text)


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
        read = _read(flags.groundTruth, flags.predictions)
        split, poses = read.value
        print(f"# gt frames  : {split.frames}\n# pred frames: {split.frames}")
        found = read.then(
            lambda _: _measure(split.data, poses, tasks, flags.outputDir, True, flags.saveEvalPerSequence)
        )
    except GpuevalError as error:
        print(f"gpueval: {error}", file=sys.stderr)
        return 2
    for text in found.warnings:
        print(f"Warning: {text}", file=sys.stderr)
    for task, values in zip(tasks, found.value, strict=True):
        joints, *others = values.values()
        totals = [own[COUNT] for own in others] if task is _TRACKING else []
        print(task.caption)
        printTable(np.append(joints, totals)[:, None], task is _TRACKING)
    return 0


def _read(root: PathLike, predictions: PathLike) -> Noted[tuple[PoseTrackSplit, Poses]]:
    split = cast(PoseTrackSplit, Pipeline.of(find_benchmark("posetrack18"), {}, ()).open(Settings(root=root)).value)
    found = split.read(predictions)
    notes = [text for text in split.warnings + found.warnings if not isinstance(text, Departure)]  # the year is unknown
    return Noted((split, found.value), notes)


def _tables(truth: Frames, predictions: Frames) -> tuple[Sequences, Poses]:
    """As in poseval, the two lists pair by position, and every frame counts as it is."""
    if not len(truth) == len(predictions) > 0 or not all(isinstance(own, Mapping) and "seq_id" in own for own in truth):
        raise DataError("Expected two equally long lists of frames, the first with seq_id, as load_data_dir gives.")
    by_sequence = defaultdict(list)
    for place, frame in enumerate(truth):
        by_sequence[frame["seq_id"]].append(place)
    parts = []
    for places in by_sequence.values():
        part, count = as_pose_file({"annolist": [truth[at] for at in places]}, None, "The ground truth"), len(places)
        parts.append(replace(part, peopled=np.ones(count, bool), polygons=[[]] * count))
    found = as_pose_file({"annolist": [predictions[at] for places in by_sequence.values() for at in places]}, None)
    require_distinct_tracks(people := found.people, found.listing)
    names = [str(truth[places[0]].get("seq_name", number)) for number, places in by_sequence.items()]
    return join_sequences(Path(), names, parts), Poses(people.frame, people.track, people.points, people.spare)


def _measure(
    data: Sequences, poses: Poses, tasks: list[_Task], output: PathLike | None, save_total: bool, save_each: bool
) -> Noted[list[Percentages]]:
    """Each task's totals. Without `output` nothing is saved."""
    protocol, truth, tracking = PoseTrackProtocol(PoseTrackRules(kit=False)), data.truth, _TRACKING in tasks
    if folder := None if output is None or not (save_total or save_each) else Path(output).expanduser():
        require_writable(folder)
    scores = protocol.measure(poses, truth, "auto", tracking)
    if tracking and "MOTA" not in scores.metrics:
        raise DataError("Tracking is scored only with a track_id for every person.")
    if folder:
        by_name, names = {"total": scores.metrics} if save_total else {}, dict(enumerate([*JOINTS, "total"]))
        for sequence, name in enumerate(data.sequences if save_each else ()):
            own = truth.frames.sequence == sequence
            by_name[name] = protocol.measure(poses.where(own[poses.frame]), truth.only(own), "auto", tracking).metrics
        for task, (name, metrics) in product(tasks, by_name.items()):
            content = {key: values.tolist() for key, values in _percentages(task, metrics).items()}
            write_file(folder / f"{name}_{task.name}_metrics.json", json.dumps({**content, "names": names}))
    return Noted([_percentages(task, scores.metrics) for task in tasks], scores.warnings)


def _percentages(task: _Task, metrics: Mapping[str, float]) -> Percentages:
    def values(name: str) -> list[float]:
        return [*(metrics[f"{name}/{joint}"] for joint in JOINTS), metrics["mAP" if name == "AP" else name]]

    return {key: 100 * np.array(values(name)) for key, name in task.saved.items()}


def _with_integers(value: object) -> object:
    """MATLAB keeps ids as doubles, and scripts index with them."""
    if isinstance(value, dict):
        return {key: _with_integers(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _warn(texts: Iterable[str], level: int = 4) -> None:
    for text in texts:
        warnings.warn(text, GpuevalWarning, stacklevel=level)  # the user's call, past the decorators


if __name__ == "__main__":
    sys.exit(main())
