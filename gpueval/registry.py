"""The benchmarks and their options. Importing this does not import torch, so `--help` stays quick."""

import difflib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from gpueval.errors import OptionError, listing, require_choice


@dataclass(frozen=True)
class Option:
    """A keyword argument, and the command-line flag of the same name."""

    name: str
    help: str
    parse: Callable[[str], Any] | None = str  # None: no flag. `bool`: a flag without a value


@dataclass(frozen=True)
class Benchmark:
    name: str
    summary: str
    suite: str  # "module.Class" in gpueval.suites
    options: tuple[Option, ...]  # go to the suite's constructor
    model_options: tuple[Option, ...]  # go to its `run`, so only `evaluate` takes them

    def load_suite(self) -> Any:
        module, _, name = self.suite.partition(".")
        return getattr(import_module(f"gpueval.suites.{module}"), name)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def function(text: str) -> Any:
    from gpueval.models.loading import import_object

    return import_object(text) if ":" in text else text


_CONVENTION = Option("convention", "whose rules to follow where evaluators differ")
_DETECTOR = (
    Option("preprocess", "package.module:function that makes the model's input", function),
    Option("decode", "package.module:function that converts the model's output", function),
    Option("processor", "a Hugging Face image processor", None),
)
_VOC = (
    _CONVENTION,
    Option("iou_threshold", "the overlap that a match needs", float),
    Option("categories", "your own data's class names, separated by commas", names),
    Option("download", "fetch the data set if it is missing", bool),
)

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("voc07", "Pascal VOC 2007 detection, 11-point mAP", "voc.VocSuite", _VOC, _DETECTOR),
        Benchmark("voc12", "Pascal VOC 2010-2012 detection, area mAP", "voc.VocSuite", _VOC, _DETECTOR),
    )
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
