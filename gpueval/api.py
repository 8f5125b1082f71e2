"""`evaluate` and `score`."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from gpueval.default_device import shielded
from gpueval.engine.building import load_model
from gpueval.engine.devices import autocast_dtype, choose_device, require_precision
from gpueval.engine.fingerprint import describe_setting, fingerprint
from gpueval.engine.journal import Journal
from gpueval.engine.models import borrowed, devices_of, input_dtype, module_of, unwrap
from gpueval.engine.provenance import provenance, spelled_options
from gpueval.engine.ranks import Ranks
from gpueval.engine.session import Session
from gpueval.engine.timing import Stopwatch
from gpueval.errors import GpuevalWarning, OptionError, require_count
from gpueval.files import PathLike, require_writable, staged
from gpueval.ops.backend import resolve_backend
from gpueval.registry import find_benchmark, require_known
from gpueval.registry.entries import Benchmark, Option
from gpueval.report.result import Result, forget_saved, require_own_files
from gpueval.suites.base import Suite
from gpueval.tasks.labels import Classes
from gpueval.version import __version__


@shielded()
def evaluate(
    model: Any,
    benchmark: str,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
    batch_size: int | None = None,
    num_workers: int | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    save: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    autocast: bool | str | torch.dtype = False,
    distributed: bool = True,
    name: str | None = None,
    **options: Any,
) -> Result:
    """Run a model over a benchmark and return the official numbers.

    >>> gpueval.evaluate(model, "voc07", root="~/data/VOCdevkit").metrics["mAP"]

    Args:
        model: a module or any callable, or a name that `load_model` knows. Its mode and device are restored.
        benchmark: a name such as "voc07"; `gpueval list` shows them all.
        root: the data set's folder. By default $GPUEVAL_DATA, ./data and ~/data are searched.
        split: the part to score; by default the one that papers report.
        device: by default a GPU if there is one, and under `torchrun` this rank's.
        backend: "auto", "triton" or "torch".
        batch_size: frames in a forward pass, 8 by default.
        num_workers: loader processes; by default none on the CPU and up to 8 for a GPU.
        classes: the names of the model's labels, as a list by label or a mapping.
        limit: score only this many frames from the start.
        save: a folder for the benchmark's result files, `result.json` and the report.
        resume: continue a killed run from the work that it left in `save`, if there is any.
        progress: show a progress bar.
        autocast: True, "float16" or "bfloat16" runs the forward pass in mixed precision.
        distributed: under `torchrun`, share the work. Pass False where only one rank calls this.
        name: what plots, reports and comparisons call the result; by default after the model.
        **options: the benchmark's own, such as `convention`.
    """
    entry = find_benchmark(benchmark)
    _require_options(evaluate, entry, options, entry.options + entry.model_options)
    require_count("batch_size", batch_size, least=1)
    require_count("num_workers", num_workers, least=0)
    loaded = unwrap(load_model(model) if isinstance(model, str) else model)
    name, model = name or (model if isinstance(model, str) else _name_of(loaded)), loaded
    session = _session(choose_device(device, devices_of(model)), backend)
    session.batch_size, session.num_workers, session.progress = batch_size or session.batch_size, num_workers, progress
    session.autocast = autocast_dtype(autocast, session.device)
    require_precision(session.device, session.autocast, input_dtype(model))
    if resume and save is None:
        raise OptionError("resume needs save=, the folder of the run to continue.")

    with torch.cuda.device(session.device if session.device.type == "cuda" else -1):
        if distributed:
            session.ranks = Ranks.join(session.device)
        with session.ranks.together():
            suite, folder = _open(entry, session, root, split, limit, save, options)
            if folder is not None:
                session.ranks.on_first(lambda: suite.check_destination(folder))
                settings = options | {"classes": classes, "autocast": str(session.autocast), "limit": limit}
                session.journal = Journal(folder, _identity(entry, model, suite, root, settings), session.ranks, resume)
            with borrowed(model, session.device):
                predictions = suite.run(model, classes, **_chosen(options, entry.model_options))
            if folder is not None:  # first, so that nothing after the long part can lose it
                session.ranks.on_first(lambda: _write(suite, predictions, folder))
            result = _conclude(entry, suite, predictions, folder, name)
    if session.journal is not None:
        session.journal.discard()
    return result


@shielded()
def score(
    predictions: Any,
    benchmark: str,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
    classes: Classes | None = None,
    limit: int | None = None,
    save: PathLike | None = None,
    name: str | None = None,
    **options: Any,
) -> Result:
    """Score result files, or predictions in memory, in this process alone.

    >>> gpueval.score("results/VOC2007/Main", "voc07", root="~/data/VOCdevkit")

    Each benchmark's page lists the forms of `predictions`. The other arguments are those of `evaluate`,
    except that `save` writes no result files.
    """
    entry = find_benchmark(benchmark)
    _require_options(score, entry, options, entry.options)
    session = _session(choose_device(device), backend)
    suite, folder = _open(entry, session, root, split, limit, save, options)
    with session.stopwatch.on_host("reading"):
        table = suite.read(predictions, classes)
    default = _name_of_files(Path(predictions)) if isinstance(predictions, str | os.PathLike) else "predictions"
    return _conclude(entry, suite, table, folder, name or default)


def _name_of_files(path: Path) -> str:
    """The last part of the path that is not one of the benchmarks' fixed folder names."""
    return next(part for part in path.absolute().parts[::-1] if not re.fullmatch(r"Main|VOC\d+|data|baseline", part))


def _name_of(model: Any) -> str:
    owner = model if module_of(model) is None else module_of(model)
    return str(getattr(owner, "__name__", type(owner).__name__))


def _require_options(
    function: Callable[..., Any], entry: Benchmark, given: Iterable[str], own: Iterable[Option]
) -> None:
    common = [name for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY]
    require_known(given, [option.name for option in own] + common, entry)


def _chosen(options: dict[str, Any], among: Iterable[Option]) -> dict[str, Any]:
    return {option.name: options[option.name] for option in among if options.get(option.name) is not None}


def _session(device: torch.device, backend: str) -> Session:
    resolve_backend(backend, device)  # a backend that cannot run should say so before any work
    return Session(device, backend, Stopwatch(device))


def _open(
    entry: Benchmark,
    session: Session,
    root: PathLike | None,
    split: str | None,
    limit: int | None,
    save: PathLike | None,
    options: dict[str, Any],
) -> tuple[Suite[Any], Path | None]:
    require_count("limit", limit, least=1)
    if isinstance(save, bool):
        raise OptionError(f"save must be a folder, not {save}.")
    chosen = _chosen(options, entry.options)
    with session.stopwatch.on_host("reading"):
        suite = entry.load_suite()(entry.name, session, root, split, limit, **chosen)
    suite.details["options"] = spelled_options(chosen)
    if save is None:
        return suite, None
    folder = Path(save).expanduser()
    session.ranks.on_first(lambda: require_writable(folder))
    session.ranks.on_first(lambda: require_own_files(folder))
    return suite, folder


def _identity(
    entry: Benchmark, model: Any, suite: Suite[Any], root: PathLike | None, settings: dict[str, Any]
) -> dict[str, str]:
    """All that a run's predictions depend on. The batch size, the device and the rank count are not among it."""
    truth = fingerprint([value for value in vars(suite).values() if value is not suite.session])
    place = Path(root).expanduser().resolve() if isinstance(root, str | os.PathLike) else ""
    return {
        "version of gpueval": __version__,
        "model": fingerprint(model),
        "data set": f"{entry.name} {suite.split} {place} {truth}",
    } | {
        f"{key} setting": describe_setting(value)
        for key, value in settings.items()
        if value is not None and key != "download"
    }


def _write(suite: Suite[Any], predictions: Any, folder: Path) -> None:
    with staged(folder) as scratch:
        suite.write(predictions, scratch)
        forget_saved(folder)
    suite.retire_files(predictions, folder)


def _conclude(entry: Benchmark, suite: Suite[Any], predictions: Any, folder: Path | None, name: str) -> Result:
    session = suite.session
    with session.stopwatch.on_device("scoring"):
        scores = suite.score(predictions)
    made = provenance(session.device, session.backend)
    made["_steps"] = session.stopwatch.steps()
    reports = session.ranks.exchange((session.stopwatch.totals(), made))
    troubles = {kind: text for own in session.ranks.exchange(session.warnings) for kind, text in own.items()}
    stages = dict.fromkeys(stage for timings, _ in reports for stage in timings)
    result = Result(
        benchmark=entry.name,
        metrics=scores.metrics,
        curves=scores.curves,
        warnings=[*troubles.values(), *suite.warnings, *scores.warnings],
        timings={stage: max(timings.get(stage, 0.0) for timings, _ in reports) for stage in stages},
        split=suite.split,
        convention=suite.convention,
        frames=suite.frames,
        comparable=suite.comparable,
        details=suite.details,
        name=str(name),
        _layouts=scores.layouts,
        _evidence=suite.evidence(predictions),
        **reports[0][1],
    )
    if folder is not None:
        session.ranks.on_first(lambda: result.save(folder))
    if session.ranks.rank == 0:
        for text in result.warnings:
            warnings.warn(text, GpuevalWarning, stacklevel=4)
    return result
