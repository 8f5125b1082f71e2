"""The benchmarks by name. Each module here lists a family's `ENTRIES`, and none imports torch: `--help` stays quick."""

import difflib
import pkgutil
from collections.abc import Collection, Iterable
from importlib import import_module

from gpueval.errors import OptionError, listing, require_choice
from gpueval.registry.entries import Benchmark

BENCHMARKS: dict[str, Benchmark] = {
    entry.name: entry
    for module in pkgutil.iter_modules(__path__)
    for entry in getattr(import_module(f"{__name__}.{module.name}"), "ENTRIES", ())
}


def find_benchmark(name: str) -> Benchmark:
    key = name.lower() if isinstance(name, str) else name
    require_choice("benchmark", key, BENCHMARKS)
    return BENCHMARKS[key]


def require_known(given: Iterable[str], valid: Collection[str], benchmark: Benchmark) -> None:
    for name in given:
        if name not in valid:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, valid, 1))
            raise OptionError(f"Unknown option {name!r} for {benchmark.name}.{guess} Valid: {listing(valid, 100)}.")


from gpueval.report import ANALYSES

for _t, _f, _c in (
    ("detection", "voc", "Voc"),
    ("detection", "coco", "Coco"),
    ("detection3d", "kitti", "Kitti"),
    ("pose", "posetrack", "PoseTrack"),
    ("tracking", "otb", "Otb"),
    ("tracking", "vot", "Vot"),
):
    ANALYSES[_f] = f"gpueval.tasks.{_t}.diagnosis.{_f}:{_c}Analysis"
