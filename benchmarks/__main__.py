"""`python -m benchmarks [FAMILY ...]`."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import families
from benchmarks.cases import Absent
from benchmarks.harness import Bench
from benchmarks.page import table
from gpueval import GpuevalWarning
from gpueval.engine.devices import choose_device, describe_device


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(families.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time gpueval beside its peers.")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"{', '.join(known)} (default: all)")
    parser.add_argument("-k", default="", metavar="TEXT", help="only measurements whose name contains this")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows, the hardware and the versions")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(known):
        parser.error(f"unknown family {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    warnings.simplefilter("ignore", GpuevalWarning)
    device = choose_device(arguments.device)
    report: dict[str, Any] = {"machine": _machine(device), "families": {}}
    print(report["machine"])
    start = time.monotonic()
    for name in arguments.families or known:
        module, bench = importlib.import_module(f"benchmarks.families.{name}"), Bench(device)
        for measure in (m for m in module.MEASUREMENTS if arguments.k in m.__name__):
            try:
                measure(bench)
            except Absent as reason:
                bench.skipped.append(f"{measure.__name__}: {reason}")
        rows = [asdict(row) for row in bench.rows]
        family = {"method": module.__doc__, "rows": rows, "tables": bench.tables, "skipped": bench.skipped}
        report["families"][name] = family
        print(f"\n{name}\n{table(family)}\n({time.monotonic() - start:.0f} s so far)", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _machine(device: torch.device) -> str:
    return (
        f"{describe_device(device)}, {os.cpu_count()} {platform.machine()} cores, {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


if __name__ == "__main__":
    main()
