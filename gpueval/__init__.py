"""Run a model over a benchmark and get the official number: `gpueval.evaluate(model, "voc07")`."""

import importlib
from typing import TYPE_CHECKING

from gpueval.catalog import register
from gpueval.errors import GpuevalError, GpuevalWarning
from gpueval.version import __version__

if TYPE_CHECKING:
    from gpueval import compat, ops
    from gpueval.api import evaluate, score
    from gpueval.engine.building import load_model
    from gpueval.evaluator import Evaluator
    from gpueval.report.comparison import Comparison, compare
    from gpueval.report.diagnosis import Diagnosis
    from gpueval.report.result import Result, load_result

__all__ = [
    "Comparison",
    "Diagnosis",
    "Evaluator",
    "GpuevalError",
    "GpuevalWarning",
    "Result",
    "__version__",
    "compare",
    "compat",
    "evaluate",
    "load_model",
    "load_result",
    "ops",
    "register",
    "score",
]

# Imported on first use, so that the command line answers --help without loading torch.
_HOMES = {
    "evaluate": "api",
    "score": "api",
    "Evaluator": "evaluator",
    "compare": "report.comparison",
    "Comparison": "report.comparison",
    "Diagnosis": "report.diagnosis",
    "load_model": "engine.building",
    "Result": "report.result",
    "load_result": "report.result",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"gpueval.{_HOMES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"gpueval.{name}")
        raise AttributeError(f"module 'gpueval' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
