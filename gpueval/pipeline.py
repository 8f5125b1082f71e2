"""The steps that `evaluate`, `score` and `Evaluator` share: open the ground truth, and score predictions."""

import math
import pkgutil
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from gpueval.catalog import Benchmark
from gpueval.datasets.split import Split
from gpueval.engine.provenance import plain_options, provenance, spelled_options, tf32_settings
from gpueval.engine.ranks import Ranks
from gpueval.engine.session import Session
from gpueval.errors import GpuevalWarning, printable
from gpueval.ops.backend import scoring_backend
from gpueval.options import Options, Settings
from gpueval.report.result import Result
from gpueval.structures.scores import Departure, Noted, Scores
from gpueval.structures.tables import GroundTruth, Movable
from gpueval.tasks.base import BaseProtocol, Task
from gpueval.tasks.checks.images import check_images


@dataclass(frozen=True)
class Pipeline:
    """A benchmark with one call's options, and the code that its three values name."""

    benchmark: Benchmark
    given: Mapping[str, object]
    protocol: BaseProtocol[Options]
    task: Task[Options, BaseProtocol[Options]]

    @classmethod
    def of(cls, benchmark: Benchmark, given: Mapping[str, object], valid: Collection[str]) -> "Pipeline":
        benchmark = benchmark.configured(given, valid)
        protocol = pkgutil.resolve_name(benchmark.protocol.code)(benchmark.protocol)
        return cls(benchmark, given, protocol, pkgutil.resolve_name(benchmark.task.code)(benchmark.task, protocol))

    def open(self, settings: Settings, ranks: Ranks | None = None) -> Noted[Split[Movable]]:
        dataset, reader = self.benchmark.dataset, pkgutil.resolve_name(self.benchmark.dataset.code)
        if hasattr(reader, "fetch"):
            (ranks or Ranks()).on_first(lambda: reader.fetch(dataset, settings), of_each_node=True)
        split = reader(dataset, settings, **self.protocol.needs())
        if getattr(self.benchmark.task, "exif", False):
            split.truth.facts["exif"] = True
        # Whether numbers would be comparable is idle talk where there are none.
        notes = [text for text in split.warnings if split.labelled or not isinstance(text, Departure)]
        opened = Noted(split, notes + self.protocol.judge(split.truth))
        return opened.adding(limit=settings.limit) if settings.limit else opened

    def check_images(self, split: Split[Movable], session: Session) -> None:
        with session.stopwatch.on_host("checking"):
            paths, objects = split.input_files()["images"], self.protocol.objects(split.truth)
            for text in check_images(paths, objects, split.truth.size_of, "exif" in split.truth.facts, session.ranks):
                session.warn("images", text)

    def score(self, truth: GroundTruth[Movable] | None, predictions: Movable, session: Session) -> Scores:
        if truth is None:
            note = Departure("This split has no labels, so nothing was scored.")
            return Scores({self.protocol.headline: math.nan}, {}, [], [note], {"detections": len(predictions)})
        session.backend = scoring_backend(session.backend, session.device, len(predictions))
        with session.stopwatch.on_device("scoring"):
            on_device = replace(truth, rows=truth.rows.to(session.device)), predictions.to(session.device)
            scores = self.protocol.score(*on_device, session.backend)
        with session.stopwatch.on_host("checking"), np.errstate(all="ignore"):
            suspicions = self.protocol.check(replace(truth, rows=truth.rows.to("cpu")), predictions.to("cpu"))
        return replace(scores, warnings=suspicions + scores.warnings)

    def spelled_options(self) -> str:
        own = self.benchmark.values(with_model=False)
        return spelled_options({name: value for name, value in self.given.items() if name in own})

    def rules(self) -> dict[str, str]:
        """What ranks must agree on to score alike."""
        values = {f"{name} setting": str(value) for name, value in vars(self.benchmark.protocol).items()}
        return {"benchmark": self.benchmark.name} | values

    def conclude(
        self,
        scores: Scores,
        notes: Noted[object],
        session: Session,
        name: str,
        split: str,
        frames: int,
        with_model: bool,
    ) -> Result:
        """The one place where a `Result` is made, and where `comparable` is judged."""
        own = session.stopwatch.totals(), session.stopwatch.steps(), provenance(session.device, session.backend)
        timings, steps, made = zip(*session.ranks.exchange(own), strict=True)
        of_ranks = {kind: text for texts in session.ranks.exchange(session.warnings) for kind, text in texts.items()}
        texts = [*of_ranks.values(), *notes.warnings, *scores.warnings]
        values = self.benchmark.values(with_model)
        details = plain_options(values) | {"options": self.spelled_options(), "tf32": tf32_settings()}
        return Result(
            benchmark=self.benchmark.name,
            metrics=scores.metrics,
            curves=scores.curves,
            warnings=list(dict.fromkeys(printable(text) for text in texts if text)),
            timings={stage: max(one.get(stage, 0.0) for one in timings) for stage in chain(*timings)},
            split=printable(split),
            convention=self.protocol.convention,
            frames=frames,
            comparable=not any(isinstance(text, Departure) for text in texts),
            details={**details, **notes.details, **scores.details},
            name=printable(str(name)),
            _layouts=scores.layouts,
            _steps=steps[0],
            _evidence=scores.evidence,
            **made[0],
        )


def announce(result: Result, ranks: Ranks) -> Result:
    for text in result.warnings if ranks.rank == 0 else ():
        warnings.warn(text, GpuevalWarning, stacklevel=4)  # the caller of a shielded door
    return result
