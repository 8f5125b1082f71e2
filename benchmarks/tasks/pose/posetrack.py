"""Thirty real sequences in the 2017 format: 1,566 frames, 8,180 people and 8,203 perturbed predictions. poseval runs
from benchmarks.harness import scratch_folder
from the checkout in $GPUEVAL_TOOLKITS, for AP and tracking. `json` only parses the same 60 files.
"""

import gc
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench, scratch_folder
from gpueval.datasets.posetrack.annotations import read_split, sequence_files
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.posetrack.results import read_results
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.tables import AnyTable
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol


def _case() -> tuple[Path, Path, dict[str, float]]:
    folder = case_folder("posetrack") / "posetrack17-bonn30"
    case = json.loads((folder / "case.json").read_text())
    return folder / case["root"], folder / case["results"], case["expected"]


def _tables(device: torch.device) -> tuple[Poses, Truth]:
    root, results, _ = _case()
    split = read_split(root, sequence_files(root))
    poses, _ = read_results(results, Pairing(split, len(split.names), by_flag=False), None)
    return poses.to(device), split.truth.to(device)


def poseval(bench: Bench) -> None:
    root, results, _ = _case()
    if not (helpers := bench.peer("poseval.eval_helpers", "poseval")):
        return
    precision, tracking = (bench.peer(f"poseval.evaluate{name}") for name in ("AP", "Tracking"))

    def theirs() -> float:
        with scratch_folder() as scratch:
            frames = helpers.load_data_dir(["", f"{root}/", f"{results}/"])
            ap = precision.evaluateAP(*frames, str(scratch), False, False)[0]
            tracking.evaluateTracking(*frames, str(scratch), False, False)
        return float(ap[-1, 0]) / 100

    def ours() -> float:
        return gpueval.score(results, "posetrack17", root=root, device=bench.device).metrics["mAP"]

    bench.race("PoseTrack17 from files", ours, {"poseval": theirs}, agree=1e-12, aim=20)


def files(bench: Bench) -> None:
    root, results, _ = _case()

    def parse() -> None:
        for path in [*root.glob("*.json"), *results.glob("*.json")]:
            json.loads(path.read_bytes())

    def whole() -> None:
        gpueval.score(results, "posetrack17", root=root, device=bench.device)

    gc.freeze()  # or the collections that `json` sets off would also walk all of torch's objects
    try:
        ours, theirs = bench.time({"gpueval": whole, "json": parse}).values()
    finally:
        gc.unfreeze()
    bench.cost("PoseTrack17, reading and scoring", ours, "parsing them with `json`", theirs, aim=2)


def checks(bench: Bench) -> None:
    root, results, _ = _case()
    bench.checks("PoseTrack17", partial(gpueval.score, results, "posetrack17", root=root, device=bench.device))


def scaling(bench: Bench) -> None:
    poses, truth = _tables(bench.device)
    frames, sequences = len(truth.frames), int(truth.frames.sequence[-1]) + 1

    def tenfold(table: AnyTable) -> AnyTable:
        return table.cat([replace(table, frame=table.frame + frames * copy) for copy in range(10)])

    many = tenfold(truth.frames)
    many = replace(many, sequence=many.sequence + many.frame // frames * sequences)
    large = tenfold(poses), replace(truth, names=list(truth.names) * 10, frames=many, people=tenfold(truth.people))
    protocol = PoseTrackProtocol(PoseTrackRules(kit=False))
    bench.scaling(
        "PoseTrack17 in memory",
        lambda: protocol.measure(poses, truth, "auto"),
        lambda: protocol.measure(*large, "auto"),
    )


MEASUREMENTS = (poseval, files, checks, scaling)
