"""Write docs/api.md from the signatures and docstrings of the public names: `python docs/make_api.py`."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import gpueval

INTRODUCTION = """# API reference

<!-- Written by docs/make_api.py. Edit the docstrings, and run that. -->

`gpueval list` and each benchmark's page give the `**options`. [Results](results.md) explains a result's fields and
tables, and [PoseTrack](posetrack.md#in-place-of-poseval) has the functions of `gpueval.compat.poseval`."""
FIRST = ["evaluate", "score", "Evaluator", "Result", "compare", "Comparison", "Diagnosis"]


def wrap(text: str, bullet: str = "") -> str:
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False, **indents)


def call(name: str, function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def docstring(value: object, bullet: str = "- ") -> tuple[str, list[str]]:
    """Its prose, without the examples, and a list item for each argument."""
    prose, arguments = [], []
    for paragraph in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        if paragraph.startswith("Args:"):
            entries = (entry.split(":", 1) for entry in re.split(r"\n    (?=\S)", paragraph)[1:])
            arguments = [wrap(f"`{name}`:{text}", bullet) for name, text in entries]
        elif not paragraph.startswith(">>>"):
            prose.append(paragraph)
    if not any(prose):
        raise ValueError(f"{value} is public, and needs a docstring.")
    return " ".join(prose), arguments


def members(owner: type) -> Iterator[str]:
    if dataclasses.is_dataclass(owner):
        fields = [f"`{own.name}`" for own in dataclasses.fields(owner) if not own.name.startswith("_")]
        yield from [wrap(f"Fields: {', '.join(fields)}.", "- ")] if fields else []
    for name, member in vars(owner).items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            prose, arguments = docstring(member, "  - ")
            yield wrap(f"{call(name, member) if callable(member) else f'`{name}`'}: {prose}", "- ")
            yield from arguments


def entry(name: str, value: Callable[..., object]) -> Iterator[str]:
    is_class = isinstance(value, type)
    prose, arguments = docstring(value)
    yield f"### `{name}`"
    if not (dataclasses.is_dataclass(value) or (is_class and issubclass(value, Exception))):  # users make neither
        yield wrap(call(name, value))
    yield wrap(prose)
    yield "\n".join(arguments)
    if is_class and (own := "\n".join(members(value))):
        yield from ["Its methods:"] * bool(arguments)
        yield own


def section(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    yield wrap(docstring(module)[0])
    for name in sorted(module.__all__, key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST)):
        if callable(value := getattr(module, name)):
            yield from entry(name, value)


def page() -> str:
    blocks = [block for module in (gpueval, gpueval.ops, gpueval.compat) for block in section(module)]
    return "\n\n".join(filter(None, [INTRODUCTION, *blocks])) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
