"""Options. Each is one dataclass field, which gives its keyword, flag, help and check. Nothing here imports torch."""

import importlib
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, SupportsIndex, TypeVar

from typing_extensions import dataclass_transform

from gpueval.errors import GpuevalError, ModelError, OptionError, listing, require_choice
from gpueval.files import PathLike

AnyOptions = TypeVar("AnyOptions", bound="Options")


@dataclass(frozen=True)
class Kind:
    """The values that an option takes."""

    wanted: str  # completes "must be"
    clean: Callable[[Any], object]  # gives the value to keep, or None to refuse it
    parse: Callable[[str], object] | None = str  # of a flag's text. None: no flag. `bool`: a flag without a value
    choices: tuple[str, ...] = ()

    def check(self, name: str, value: object) -> object:
        try:
            cleaned = self.clean(value)
        except GpuevalError:
            raise
        except (TypeError, ValueError):
            cleaned = None
        if self.choices:
            require_choice(name, cleaned or value, self.choices)
        if cleaned is None:
            raise OptionError(f"{name} must be {self.wanted}, not {value!r:.100}.")
        return cleaned

    def read(self, text: str) -> object:
        """Text that does not parse stays text, so that `check` refuses it as it would from Python."""
        try:
            return self.parse(text) if self.parse else text
        except GpuevalError:
            raise
        except ValueError:
            return text


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    with_model: bool = False  # only `evaluate` takes it
    recorded: bool = True  # in results and the resume fingerprint


def option(default: object, kind: Kind, help: str, *, with_model: bool = False, recorded: bool = True) -> Any:
    return field(default=default, metadata={"option": Option(kind, help, with_model, recorded)})


of_run = partial(option, with_model=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Options:
    """Each subclass is a frozen dataclass, checked when it is made. `code` names the "module:Class" that acts on it."""

    code: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, own in self.declared().items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, own.kind.check(name, value))

    def given(self: AnyOptions, values: Mapping[str, object]) -> AnyOptions:
        """Made anew, with those of the values that are its own options. None stands for the default."""
        fixed = {own.name: getattr(self, own.name) for own in fields(self) if "option" not in own.metadata}
        return type(self)(**fixed, **{name: values[name] for name in self.declared() if values.get(name) is not None})

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {own.name: own.metadata["option"] for own in fields(cls) if "option" in own.metadata}


def choice(*choices: str) -> Kind:
    def clean(value: str) -> str:
        return value.lower() if isinstance(value, str) and value.lower() in choices else value

    return Kind(listing(choices), clean, choices=choices)


def count(least: int) -> Kind:
    def clean(value: SupportsIndex) -> int | None:
        return operator.index(value) if not isinstance(value, bool) and operator.index(value) >= least else None

    return Kind(f"a whole number, {least} or more", clean, _number)


def number(wanted: str = "a number", fits: Callable[[float], bool] = lambda _: True) -> Kind:
    return Kind(wanted, lambda value: float(value) if _is_number(value) and fits(value) else None, _number)


def numbers(wanted: str, fits: Callable[[tuple[float, ...]], bool], separators: str = ",") -> Kind:
    """One number or several, which are kept as a tuple."""

    def clean(given: object) -> tuple[float, ...] | None:
        # By way of the shortest decimals, so that a float32 0.55 means 0.55.
        items: list[Any] = list(given) if isinstance(given, Iterable) and getattr(given, "ndim", None) != 0 else [given]
        items = [own.numpy() if hasattr(own, "numpy") else own for own in items]
        items = [own[()] if hasattr(own, "shape") else own for own in items]
        if not items or not all(_is_number(own) and math.isfinite(own) for own in items):
            return None
        values = tuple(_number(str(own)) for own in items)
        return values if fits(values) else None

    return Kind(wanted, clean, lambda text: list(map(_number, re.split(f"[{separators}]", text))))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def _number(text: str) -> float:
    return int(text) if text.strip().lstrip("-").isdecimal() else float(text)


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def clean_names(given: Iterable[str]) -> list[str] | None:
    names = [] if isinstance(given, str) else list(given)
    return list(map(str, names)) if names and all(isinstance(name, str) and name.strip() for name in names) else None


def import_object(name: str) -> Any:
    """The object at "package.module:attribute", looking in the current folder too, as `python -m` does."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), attribute]):
        raise OptionError(f"{name!r} is not of the form package.module:name.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"Cannot import {name}: {error}. Check the name and PYTHONPATH.") from error


def imported(text: str) -> object:
    return import_object(text) if ":" in text else text


def anything(parse: Callable[[str], object] | None = str) -> Kind:
    """For a value that only its user can judge, such as a tensor."""
    return Kind("", lambda value: value, parse)


FLAG = Kind("True or False", lambda value: bool(value) if value in (True, False) else None, bool)
PATH = Kind("a path", lambda value: value if isinstance(value, str | os.PathLike) else None)
FUNCTION = Kind("a function", lambda value: value if callable(value) else None, imported)
NAMES = Kind("a list of names", clean_names, split_names)
FRACTION = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
BACKENDS = ("auto", "triton", "torch")
_PRECISIONS = ("float16", "bfloat16")


def _precision(value: object) -> object:
    if not isinstance(value, bool):
        require_choice("autocast", value := str(value).removeprefix("torch."), _PRECISIONS)
    return value


class Settings(Options):
    """The arguments that every benchmark takes."""

    root: Any = option(None, anything(), "the data set (default: $GPUEVAL_DATA, ./data or ~/data)")
    split: str | None = option(None, anything(), "default: the one that papers report, or val")
    limit: int | None = option(None, count(1), "score only the first N")
    save: PathLike | None = option(None, replace(PATH, wanted="a folder"), "a folder for the result and its files")
    name: str | None = option(None, anything(), "what reports and comparisons call the result")
    device: Any = option(None, anything(), "cpu, cuda or cuda:N")
    backend: str = option("auto", choice(*BACKENDS), "whether kernels or their torch twins run")
    batch_size: int = of_run(8, count(1), "frames in a forward pass")
    num_workers: int | None = of_run(None, count(0), "loader processes")
    autocast: bool | str = of_run(False, Kind("", _precision), "mixed precision: float16 or bfloat16")
    resume: bool = of_run(False, FLAG, "continue a killed run from its --save folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.save is None:
            raise OptionError("resume needs save=, the folder of the run to continue.")
