"""Counts that predict GPU time; none of them is a time. The first table follows the Triton path of a scoring or a
batch: each kernel's launch is recorded, and its twin supplies the result. Bytes are the sizes of all inputs and
outputs of every operation and launch, so they overstate gathers. Variants are the kernels that a first call compiles,
which sizes never change. The second table is `ptxas -v` on each kernel's worst variant. On a GPU, each kernel is also
timed against its twin on the largest input that these workloads give it.
"""

import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.batches import batches
from benchmarks.cases import Absent, case_folder, scoring
from benchmarks.counting import counted, tensor_bytes, uncounted
from benchmarks.harness import Bench, Work
from gpueval.ops.backend import Operation, all_operations

_CASES = {
    "voc07-test-yolov2": "voc",
    "coco-val2017-detr": "coco",
    "coco-keypoints-val2017-subset": "coco",
    "kitti-val-pointpillars": "kitti",
    "otb100-ccot": "tracking",
    "vot2018-siamrpnpp": "tracking",
    "posetrack17-bonn30": "posetrack",
    "posetrack21-bonn5": "posetrack",
}


def case_scoring(name: str, device: torch.device) -> Work:
    folder = case_folder(_CASES[name]) / name
    case = json.loads((folder / "case.json").read_text())
    return scoring(case["benchmark"], folder / case["root"], folder / case["results"], device, **case["options"])[2]


def _workloads(device: torch.device) -> Iterator[tuple[str, Work]]:
    yield from batches(device)
    yield from ((f"Scoring `{name}`", case_scoring(name, device)) for name in _CASES)


def _intercepted(work: Work, stand_in: Callable[..., Any]) -> None:
    with mock.patch.object(Operation, "__call__", lambda self, *arguments, backend: stand_in(self, arguments)):
        work()


def _launching() -> Any:
    try:
        from gpueval.kernels import launch
    except ImportError as error:
        raise Absent("Triton is not installed") from error
    return launch


def counts_of(work: Work) -> tuple[Counter[str], list[Any]]:
    """The counts of the Triton path, and its launches."""

    def record(operation: Operation[Any], arguments: tuple[Any, ...]) -> Any:
        operation.kernel(*arguments)
        with uncounted():
            return operation.twin(*arguments)

    with _launching().recorded_launches() as launches, counted() as own:
        _intercepted(work, record)
    return own, launches


def counts(bench: Bench) -> None:
    rows = []
    for name, work in _workloads(torch.device("cpu")):
        own, launches = counts_of(work)
        variants = {
            (one.kernel, str(one.constants), *(getattr(argument, "dtype", None) for argument in one.arguments))
            for one in launches
        }
        moved = own["bytes"] + tensor_bytes([one.arguments for one in launches])
        numbers = (
            len(launches),
            own["computing operations"],
            own["host reads"],
            own["uploads"],
            round(moved / 1e6),
            len(variants),
        )
        rows.append([name, *(f"{number:,}" for number in numbers)])
    bench.tables.append(
        [["Work", "Kernel launches", "torch operations", "Host reads", "Uploads", "MB", "Variants"], *rows]
    )


def registers(bench: Bench) -> None:
    ptxas = Path(_launching().triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"

    def usage(variant: Any) -> tuple[int, int]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernel.ptx").write_text(variant.asm["ptx"])
            target = re.findall(r"\.target (\w+)", variant.asm["ptx"])[0]
            command = [ptxas, "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx"]
            log = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True).stderr
        return int(re.findall(r"Used (\d+) reg", log)[0]), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))

    rows = []
    for operation in all_operations():
        worst = (map(max, zip(*map(usage, operation.compile(capability)), strict=True)) for capability in (61, 90))
        rows.append([f"`{operation.name}`", *(str(number) for both in worst for number in both)])
    bench.tables.append([["Kernel", "sm_61 registers", "Spilled bytes", "sm_90 registers", "Spilled bytes"], *rows])


def twins(bench: Bench) -> None:
    if not bench.on_gpu:
        raise Absent("kernels can only be timed on a GPU")
    largest: dict[Operation[Any], tuple[Any, ...]] = {}

    def note(operation: Operation[Any], arguments: tuple[Any, ...]) -> Any:
        largest[operation] = max(largest.get(operation, ()), arguments, key=tensor_bytes)
        return operation.twin(*arguments)

    for _, work in _workloads(bench.device):
        _intercepted(work, note)
    for operation in all_operations():
        arguments = largest.get(operation) or operation.examples(bench.device)[0]
        work = f"`{operation.name}`" + ("" if operation in largest else ", on its small example")
        bench.race(
            work, partial(operation.kernel, *arguments), {"its twin": partial(operation.twin, *arguments)}, None, 1
        )


MEASUREMENTS = (counts, registers, twins)
