"""Thirty real sequences in the 2017 format: 1,566 frames, 8,180 people and 8,203 perturbed predictions. poseval is
not on PyPI, so its row is against a quoted time and not side by side: 21.8 s for AP and tracking, on one core of the
kind of machine that measured the CPU figures. `json` only parses the same 60 files.
"""

import gc
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench
from gpueval.datasets.posetrack.annotations import read_split, sequence_files
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.posetrack.results import read_results
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.tables import AnyTable
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol

_POSEVAL_SECONDS = 21.8


def _case() -> tuple[Path, Path, dict[str, float]]:
    folder = case_folder("posetrack") / "posetrack17-bonn30"
    case = json.loads((folder / "case.json").read_text())
    return folder / case["root"], folder / case["results"], case["expected"]


def _tables(device: torch.device) -> tuple[Poses, Truth]:
    root, results, _ = _case()
    split = read_split(root, sequence_files(root))
    poses, _ = read_results(results, Pairing(split, len(split.names), by_flag=False), None)
    return poses.to(device), split.truth.to(device)


def scoring(bench: Bench) -> None:
    tables, expected = _tables(bench.device), _case()[2]

    def ours() -> list[float]:
        metrics = PoseTrackProtocol(PoseTrackRules(kit=False)).measure(*tables, "auto").metrics
        return [metrics[name] for name in expected]

    timing = bench.time({"gpueval": ours, "poseval's numbers": lambda: list(expected.values())}, agree=1e-12)["gpueval"]
    peer, speedup = ("poseval", f"{_POSEVAL_SECONDS} s (quoted)"), _POSEVAL_SECONDS / timing.seconds
    bench.add("PoseTrack17 AP and MOTA in memory", str(timing), *peer, speedup, "times as fast", aim=20, least=True)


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
    bench.cost("PoseTrack17 from files", ours, "parsing them with `json`", theirs, aim=2)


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


MEASUREMENTS = (scoring, files, checks, scaling)
