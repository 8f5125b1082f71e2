"""What users may rely on for good. A line of `public.txt` may gain optional arguments, and never lose anything."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import gpueval
from gpueval.catalog import BUILT_IN, find_benchmark
from gpueval.cli import commands as cli
from gpueval.compat import poseval, pysot_eval
from gpueval.report.comparison import Comparison
from gpueval.report.diagnosis import Diagnosis


def call(name, function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{inspect.Signature([parameter for parameter in bare if parameter.name != 'self'])}"


def members(owner):
    if not dataclasses.is_dataclass(owner):
        yield call(owner.__name__, owner.__init__)
    for name in sorted({*vars(owner), *getattr(owner, "__annotations__", ())}):
        if not name.startswith("_"):
            member, title = getattr(owner, name, None), f"{owner.__name__}.{name}"
            yield call(title, member) if inspect.isfunction(member) else title


def flags(main, arguments, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, "--help"])
    headings = " ".join(re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE))
    return " ".join(sorted(set(re.findall(r"(?<![\w-])--?\w[\w-]*", headings)) - {"-h", "--help"}))


def public_lines(capsys):
    for module in (gpueval, gpueval.ops, gpueval.compat):
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            yield call(title, value) if inspect.isfunction(value) else title
    for owner in (gpueval.Evaluator, gpueval.Result, Diagnosis, Comparison):
        yield from members(owner)
    for name in BUILT_IN:
        options = find_benchmark(name).options(with_model=True)
        scoring, running = (
            " ".join(n for n, own in options.items() if own.with_model == flag) for flag in (False, True)
        )
        yield f"{name}: {scoring}; with a model: {running}"
    for command in ("run", "score", "compare", "demo", "doctor", "list"):
        yield f"gpueval {command} {flags(cli.main, [command], capsys)}".strip()
    for module in (poseval, pysot_eval):
        yield f"python -m {module.__name__} {flags(module.main, [], capsys)}"


def promises(lines):
    """A signature is one promise, and so is each flag of a command and each option of a benchmark."""
    for line in lines:
        if found := re.fullmatch(r"([\w-]+): (.*); with a model: (.*)", line):
            yield from ((found[1], door, name) for door in (2, 3) for name in found[door].split())
        else:
            command, *own = line.split(" -") if line.startswith("gpueval ") else [line]
            yield from ((command, flag) for flag in ["", *own])


def test_the_public_names_are_the_pinned_ones(capsys):
    pinned = Path(__file__).with_name("public.txt").read_text().splitlines()
    assert set(promises(public_lines(capsys))) == set(promises(pinned))
