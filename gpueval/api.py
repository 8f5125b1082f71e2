"""`evaluate` and `score`."""

import contextlib
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, overload

import torch

from gpueval.catalog import find_benchmark
from gpueval.datasets.split import Split
from gpueval.default_device import shielded
from gpueval.engine.building import load_model
from gpueval.engine.devices import autocast_dtype, choose_device, require_precision, scoring_device
from gpueval.engine.exported import Exported
from gpueval.engine.fingerprint import describe_setting, fingerprint
from gpueval.engine.journal import Journal
from gpueval.engine.models import (
    borrowed,
    devices_of,
    first_ranks_statistics,
    input_dtype,
    module_of,
    modules_in,
    require_unsharded,
    unwrap,
)
from gpueval.engine.ranks import Ranks
from gpueval.engine.saving import PATIENCE_SECONDS, locked, require_no_less, require_own, save_files
from gpueval.engine.session import Session
from gpueval.errors import OptionError, listing
from gpueval.files import PathLike
from gpueval.ops.backend import LARGE_SCORING_ROWS
from gpueval.options import Settings
from gpueval.pipeline import Pipeline, announce
from gpueval.report.result import Result
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Movable
from gpueval.tasks.labels import Classes
from gpueval.version import __version__


class _Opened(NamedTuple):
    """A benchmark whose ground truth is read."""

    pipeline: Pipeline
    split: Noted[Split[Movable]]
    folder: Path | None  # to save in


@overload
def evaluate(model: Any, benchmark: str, **options: Any) -> Result: ...
@overload
def evaluate(model: Any, benchmark: list[str] | tuple[str, ...], **options: Any) -> list[Result]: ...
@shielded()
def evaluate(
    model: Any,
    benchmark: str | list[str] | tuple[str, ...],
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
) -> Result | list[Result]:
    """Run a model over a benchmark and return the official numbers.

    >>> gpueval.evaluate(model, "voc07", root="~/data/VOCdevkit").metrics["mAP"]

    Args:
        model: a module or any callable, or a name that `load_model` knows. Its mode and device are restored.
        benchmark: a name such as "voc07"; `gpueval list` shows them all. Several, such as ["coco", "coco-segm"], share
            one run of the model and give a list of results. Each is saved in a folder of its name inside `save`.
        root: the data set's folder. By default $GPUEVAL_DATA, ./data and ~/data are searched.
        split: by default the one that papers report. One without labels only gives the files to submit.
        device: by default a GPU if there is one, and under `torchrun` this rank's.
        backend: "auto", "triton" or "torch".
        batch_size: frames in a forward pass; 8 by default, or 1 for a Hugging Face detector on a CPU.
        num_workers: loader processes; by default none on the CPU and up to 8 for a GPU.
        classes: the names of the model's labels, as a list by label or a mapping.
        limit: score only this many frames from the start.
        save: a folder for the benchmark's result files, `result.json` and the report.
        resume: continue a killed run from the work that it left in `save`, if there is any.
        progress: show a progress bar.
        autocast: True, "float16" or "bfloat16" runs the forward pass in mixed precision.
        distributed: under `torchrun`, split the work. Pass False where only one rank calls this.
        name: what plots, reports and comparisons call the result; by default after the model.
        **options: the benchmark's own, such as `convention`.
    """
    several = isinstance(benchmark, list | tuple)
    pipelines = _pipelines(evaluate, list(benchmark) if several else [benchmark], options, with_model=True)
    tasks = [own.task for own in pipelines]
    tasks[0].require_one_run(tasks[1:])
    of_run = {"batch_size": batch_size, "num_workers": num_workers, "autocast": autocast, "resume": resume}
    common = {"root": root, "split": split, "limit": limit, "save": save, "backend": backend}
    settings = Settings().given(of_run | common)
    is_named = isinstance(model, str | os.PathLike)
    name = name or (str(model) if is_named else None)
    model = unwrap(load_model(model) if is_named else model)
    name = name or _name_of(model)
    require_unsharded(modules_in(model))
    session = Session.on(choose_device(device, devices_of(model)), settings.backend)
    session.batch_size, session.num_workers, session.progress = settings.batch_size, settings.num_workers, progress
    session.chose_batch_size = batch_size is not None
    session.autocast = autocast_dtype(settings.autocast, session.device)
    require_precision(session.device, session.autocast, input_dtype(model))

    with torch.cuda.device(session.device if session.device.type == "cuda" else -1):
        ranks = session.ranks = Ranks.join(session.device) if distributed else Ranks()
        with contextlib.ExitStack() as held, ranks.together():
            if sharing := ranks.sharing_warning(session.device):
                session.warn("device", sharing)
            # Training scripts often name a folder on rank 0 alone.
            saving = [own for own in ranks.exchange((settings.save, settings.resume)) if own[0] is not None]
            if saving:
                settings = replace(settings, save=settings.save or saving[0][0], resume=saving[0][1])
            opened = [_open(own, settings, session, held, with_files=True, apart=several) for own in pipelines]
            found = _run(model, opened, settings, classes, session)
            results = _finish(opened, found, session, name, [own.folder for own in opened], with_model=True)
            if session.journal is not None:
                session.journal.discard()
    for result in results:
        announce(result, ranks)
    return results if several else results[0]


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

    Each benchmark's page lists the forms of `predictions`. The other arguments are those of `evaluate`, except that
    `save` writes result files only for a split without labels, and that a small scoring stays on the CPU unless the
    process uses a GPU already.
    """
    (pipeline,) = _pipelines(score, [benchmark], options, with_model=False)
    settings = Settings(root=root, split=split, limit=limit, save=save, backend=backend)
    # By name, Triton needs the GPU however small the scoring.
    least_rows = LARGE_SCORING_ROWS * (settings.backend == "triton")
    session = Session.on(scoring_device(device, least_rows)[0], settings.backend)
    files = Path(predictions).expanduser() if isinstance(predictions, str | os.PathLike) else None
    default = _name_of_files(files) if files else "predictions"
    with contextlib.ExitStack() as held:
        reader = pkgutil.resolve_name(pipeline.benchmark.dataset.code)
        if files and hasattr(reader, "read_ahead"):
            with session.stopwatch.on_host("reading"):
                predictions = held.enter_context(reader.read_ahead(files, **pipeline.protocol.needs()))
        opened = _open(pipeline, settings, session, held, with_files=False)
        with session.stopwatch.on_host("reading"):
            found = opened.split.then(lambda own: pipeline.task.read(own, predictions, classes, session.device))
        session.device, notes = scoring_device(device, max(least_rows, len(found.value)))
        session.stopwatch.device = session.device
        found = found.then(lambda rows: pipeline.task.complete(opened.split.value, rows, session))
        if (folder := opened.folder) and not opened.split.value.labelled:
            if files and files.resolve().is_relative_to(folder.resolve()):
                notes.append("save= writes the files to submit only in a folder that does not hold the input.")
            else:
                files, found = folder, found.adding(*_write(opened.split.value, found.value, folder))
        (result,) = _finish([opened], [found.adding(*notes)], session, name or default, [files], with_model=False)
    return announce(result, session.ranks)


def _name_of_files(path: Path) -> str:
    """The last part of the path that is not one of the benchmarks' fixed folder names."""
    return next(part for part in path.absolute().parts[::-1] if not re.fullmatch(r"Main|VOC\d+|data|baseline", part))


def _name_of(model: object) -> str:
    if isinstance(model, Exported):
        return model.name
    owner = model if module_of(model) is None else module_of(model)
    return str(getattr(owner, "__name__", type(owner).__name__))


def _pipelines(
    door: Callable[..., Any], names: Sequence[Any], options: Mapping[str, object], with_model: bool
) -> list[Pipeline]:
    """Each benchmark gets those of the options that it has."""
    if not (benchmarks := list(map(find_benchmark, names))):
        raise OptionError("The list of benchmarks is empty.")
    valid = [name for benchmark in benchmarks for name in benchmark.options(with_model)]
    valid += [name for name, own in inspect.signature(door).parameters.items() if own.kind is own.KEYWORD_ONLY]
    return [Pipeline.of(benchmark, options, dict.fromkeys(valid)) for benchmark in benchmarks]


def _open(
    pipeline: Pipeline,
    settings: Settings,
    session: Session,
    held: contextlib.ExitStack,
    with_files: bool,
    apart: bool = False,
) -> _Opened:
    """Once it is known to be safe to save in the folder, whose lock `held` keeps."""
    with session.stopwatch.on_host("reading"):
        opened = pipeline.open(settings, session.ranks)
    if settings.save is None:
        return _Opened(pipeline, opened, None)
    folder, split = Path(settings.save, pipeline.benchmark.name * apart).expanduser(), opened.value

    def guard() -> None:
        held.enter_context(locked(folder, 0 if with_files else PATIENCE_SECONDS))
        require_own(folder, split.result_files(folder) if with_files else (), split.name if split.shares_ids else None)
        require_no_less(folder, split.frames, opened.details | {"options": pipeline.spelled_options()})

    session.ranks.on_first(guard)
    return _Opened(pipeline, opened, folder)


def _run(
    model: object, opened: Sequence[_Opened], settings: Settings, classes: Classes | None, session: Session
) -> list[Noted[Any]]:
    """Each benchmark's predictions. Its files are written at once, so that nothing after the long part loses them."""
    ranks, (first, *others) = session.ranks, opened
    for pipeline, split, _ in opened if ranks.count > 1 else ():
        data = {"list of frames or ground truth": fingerprint(split.value.truth)}
        ranks.require_equal(pipeline.rules() | data | {"classes": describe_setting(classes)})
    first.pipeline.check_images(first.split.value, session)
    if first.folder is not None:
        each = [_identity(own.pipeline, own.split.value, settings, classes, session.autocast) for own in opened]
        identity = {key: ", ".join({own[key]: 0 for own in each if key in own}) for key in chain(*each)}
        session.journal = Journal(first.folder, identity, ranks, settings.resume)
    with borrowed(model, session.device) as ready, first_ranks_statistics(model, ranks):
        rest = [(own.pipeline.task, own.split.value) for own in others]
        outputs = first.pipeline.task.run_with(rest, first.split.value, ready, classes, session)
    found = []
    for (_, split, folder), own in zip(opened, outputs, strict=True):
        notes = ranks.on_first(partial(_write, split.value, own.value, folder)) if folder else None
        found.append(own.after(split).adding(*notes or ()))
    return found


def _identity(
    pipeline: Pipeline, split: Split[Movable], settings: Settings, classes: object, autocast: object
) -> dict[str, str]:
    """What a run's predictions depend on, but for the model, which is known by its output."""
    place = Path(settings.root).expanduser().resolve() if isinstance(settings.root, str | os.PathLike) else ""
    values = pipeline.benchmark.values(with_model=True)
    values |= {"classes": classes, "autocast": str(autocast), "limit": settings.limit}
    return {
        "version of gpueval": __version__,
        "data set": f"{pipeline.benchmark.name} {split.name} {place} {fingerprint(split.truth)}",
    } | {f"{name} setting": describe_setting(value) for name, value in values.items() if value is not None}


def _write(split: Split[Movable], predictions: Movable, folder: Path) -> list[str]:
    notes = save_files(folder, lambda new: split.write(new, predictions), split.result_files(folder), split.name)
    if not split.labelled:
        covered = f"{split.scored:,} of {len(split.ids):,} {split.unit.replace('images', 'frames')}"
        notes.append(f"The files to submit are in {folder}. They cover {covered}.")
    others = split.other_results(folder)
    return notes + [f"{folder} also holds another run's results for {listing(others, 3)}."] * bool(others)


def _finish(
    opened: Sequence[_Opened],
    found: Sequence[Noted[Any]],
    session: Session,
    name: str,
    sources: Sequence[Path | None],
    with_model: bool,
) -> list[Result]:
    """The results, saved, each with the timings of the whole call. `sources` hold the predictions."""
    scores = [
        pipeline.score(split.value.truth if split.value.labelled else None, own.value, session)
        for (pipeline, split, _), own in zip(opened, found, strict=True)
    ]
    results = []
    for (pipeline, split, folder), scored, own, source in zip(opened, scores, found, sources, strict=True):
        own = own.adding(*["save= writes the files to submit."] * (not split.value.labelled and not folder))
        result = pipeline.conclude(scored, own, session, name, split.value.name, split.value.frames, with_model)
        result = replace(result, _source=source and source.resolve())
        notes = session.ranks.on_first(partial(result._save, folder)) if folder else None
        results.append(replace(result, warnings=result.warnings + (notes or [])))
    return results
