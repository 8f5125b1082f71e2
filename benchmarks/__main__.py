"""`python -m benchmarks [FAMILY ...]`."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Absent
from benchmarks.harness import Bench
from benchmarks.page import table
from gpueval import GpuevalWarning
from gpueval.engine.devices import choose_device, describe_device

_FAMILIES = {
    "coco": "tasks.detection.coco",
    "dota": "tasks.detection.dota",
    "kernels": "kernels.counts",
    "models": "tasks.detection.models",
    "ptx": "kernels.ptx",
    "kitti": "tasks.detection3d.kitti",
    "lvis": "tasks.detection.lvis",
    "lasot": "tasks.tracking.lasot",
    "posetrack": "tasks.pose.posetrack",
    "report": "report",
    "ssd": "tasks.detection.ssd",
    "tracking": "tasks.tracking.tracking",
    "voc": "tasks.detection.voc",
    "yolo": "tasks.detection.yolo",
}


def main() -> None:
    known = list(_FAMILIES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time gpueval beside its peers.")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"{', '.join(known)} (default: all)")
    parser.add_argument("-k", default="", metavar="TEXT", help="only measurements whose name contains this")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows, the hardware and the versions")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(known):
        parser.error(f"unknown family {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    device, names, start = choose_device(arguments.device), arguments.families or known, time.monotonic()
    report: dict[str, Any] = {"machine": _machine(device), "families": {}}
    if len(names) == 1:
        report["families"][names[0]] = family = _measure(names[0], arguments.k, device)
        print(f"\n{names[0]} on {report['machine']}\n{table(family, with_aims=True)}")
    else:
        for name in names:
            report["families"] |= _in_own_process(name, arguments.k, device)
        print(f"\nThat took {time.monotonic() - start:.0f} s.")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _measure(name: str, keyword: str, device: torch.device) -> dict[str, Any]:
    warnings.simplefilter("ignore", GpuevalWarning)
    module, bench = importlib.import_module(f"benchmarks.{_FAMILIES[name]}"), Bench(device)
    for measure in (m for m in module.MEASUREMENTS if keyword in m.__name__):
        try:
            measure(bench)
        except Absent as reason:
            bench.skipped.append(f"{measure.__name__}: {reason}")
    rows = [asdict(row) for row in bench.rows]
    return {"method": module.__doc__, "rows": rows, "tables": bench.tables, "skipped": bench.skipped}


def _in_own_process(name: str, keyword: str, device: torch.device) -> dict[str, Any]:
    """The heap that one family leaves behind changes the next one's times."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "family.json")
        flags = ["-k", keyword, f"--device={device}", f"--json={path}"]
        subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
        return json.loads(path.read_text(encoding="utf-8"))["families"]


def _machine(device: torch.device) -> str:
    return (
        f"{describe_device(device)}, {os.cpu_count()} {platform.machine()} cores, {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


if __name__ == "__main__":
    main()
