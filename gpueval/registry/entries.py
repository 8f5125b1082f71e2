"""How a benchmark and its options are declared, and the options that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any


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
    from gpueval.engine.building import import_object

    return import_object(text) if ":" in text else text


CONVENTION = Option("convention", "whose rules to follow where evaluators differ")
DETECTOR = (
    Option("preprocess", "package.module:function that makes the model's input", function),
    Option("decode", "package.module:function that converts the model's output", function),
    Option("processor", "a Hugging Face image processor", None),
)
