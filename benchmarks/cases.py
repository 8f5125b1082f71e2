"""The conformance cases. They are third-party data, so they lie beside the checkout and not in it."""

import contextlib
import hashlib
import importlib.util
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpueval.catalog import find_benchmark
from gpueval.options import Settings
from gpueval.pipeline import Pipeline
from gpueval.structures.scores import Scores

ARCHIVES = Path(os.environ.get("GPUEVAL_CASES", Path(__file__).resolve().parents[2] / "shared" / "conformance"))


class Absent(Exception):
    """Something that a measurement needs is not on this machine."""


def case_folder(area: str) -> Path:
    """The unpacked archive of an area such as "voc" or "more/lvis"."""
    archive, area = ARCHIVES / f"{area}.tar.xz", Path(area).name
    if not archive.is_file():
        raise Absent(f"{archive} is missing; GPUEVAL_CASES names the folder of the archives")
    unpacked = Path(tempfile.gettempdir()) / f"gpueval-{area}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:12]}"
    if not unpacked.exists():
        with tempfile.TemporaryDirectory() as staging, tarfile.open(archive) as tar:
            tar.extractall(staging, filter="data")
            with contextlib.suppress(OSError):  # another process got there first
                Path(staging, area).rename(unpacked)
    return unpacked


def install_ptxrun(capability: int) -> Any:
    """Have Triton compile for a GPU, and ptxrun execute that PTX on the CPU. It lies beside the archives' folder."""
    if not (ARCHIVES.parent / "ptxrun").is_dir() or importlib.util.find_spec("triton") is None:
        raise Absent(f"Triton, or ptxrun beside {ARCHIVES}, is missing")
    sys.path.append(str(ARCHIVES.parent))
    return importlib.import_module("ptxrun.driver").install(capability)


def scoring(
    benchmark: str, root: Path, results: Any, device: torch.device, backend: str = "auto", **options: Any
) -> tuple[Any, Any, Callable[[], Scores]]:
    """The opened split, its predictions on the device, and a function that scores them and does nothing else."""
    settings = Settings(root=root, split=options.pop("split", None))
    pipeline = Pipeline.of(find_benchmark(benchmark), options, options)
    split = pipeline.open(settings).value
    found = pipeline.task.read(split, results, None, device).value.to(device)
    truth = replace(split.truth, rows=split.truth.rows.to(device))
    return split, found, partial(pipeline.protocol.score, truth, found, backend)
