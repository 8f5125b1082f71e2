"""What results, reports and comparisons ask of a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import OptionError, listing
from gpueval.report.content import Cell, Chart, Picture, Plot, Rows, Section, Series, Sheet
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Array, Curve, Scores
from gpueval.structures.tables import AnyTable

_REMEDIES = {
    "reading": "keep the data set and the results on a local disk",
    "loading": "raise num_workers, or put the frames on a local disk",
    "preprocessing": "raise batch_size, or make preprocess cheaper",
    "model": "use more ranks with torchrun or, if it takes batches, raise batch_size or try autocast=True",
    "postprocessing": "raise batch_size, and see that `gpueval doctor` reports the triton backend",
    "gathering": "the ranks finished far apart or the network is slow; use GPUs of one kind",
    "scoring": "use device='cuda'",
}


@dataclass(frozen=True)
class Finds:
    """What a result finds at its best threshold, in an order that only the ground truth decides."""

    found: Array  # bool, for each thing that there is to find
    things: str  # what those are, in the plural
    group: Array  # the frame or sequence of each
    groups: Rows  # the columns that name those; the first says what they are
    false: Array | None = None  # positives in each group
    describe: Callable[[Array], Rows] | None = None  # some of the things, if they are worth listing
    condition: str = ""  # under which one counts as found


class Analysis(ABC):
    """A `score` is the least that a prediction needs to count. Without one, pictures go by the best threshold."""

    unit = "frames"  # what the bootstrap resamples and a subset picks

    def __init__(
        self, evidence: Evidence, metrics: Mapping[str, float], curves: Mapping[str, Curve], device: torch.device
    ) -> None:
        self.evidence, self.metrics, self.curves, self.device = evidence, metrics, curves, device
        self.categories: list[str] = evidence.settings.get("categories", [])
        self.sequences: list[str] = evidence.facts.get("sequences", [])
        self.ids: Sequence[object] = self.sequences if self.unit == "sequences" else evidence.facts["ids"]
        self.unit_count = len(self.ids)

    def locate(self, ids: Iterable[object]) -> list[int]:
        return locate(ids, self.ids, self.unit)

    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        return kind(**(self.evidence.truth | self.evidence.predicted)[name]).to(self.device)

    def metric_sheet(self, title: str, names: Sequence[str], metrics: Sequence[str], **more: Sequence[Cell]) -> Sheet:
        columns = {metric: [self.metrics[f"{metric}/{name}"] for name in names] for metric in metrics}
        return Sheet.of(title, {title: names, **columns, **more})

    def pr_curves(self, names: Sequence[str]) -> Plot:
        charts = [Chart(name, [_pr_series(self.curves[f"PR/{name}"], self.metrics[f"AP/{name}"])]) for name in names]
        return Plot("PR curves", "recall", "precision", charts, (0, 1), (0, 1), ranked=True)

    @abstractmethod
    def plots(self) -> list[Plot]:
        """The field's usual figures. Charts of the same title are overlaid when results are plotted together."""

    @abstractmethod
    def breakdowns(self) -> list[Sheet]:
        """Metrics by "class", "sequence" and the like, each sheet under that title.

        `compare` shows the differences in the second column of each.
        """

    @abstractmethod
    def diagnose(self) -> list[Section]: ...

    @abstractmethod
    def resample(self, copies: Tensor) -> Tensor:
        """The float64 headline metric [R] of R data sets that hold unit u `copies[r, u]` times."""

    @abstractmethod
    def listings(self) -> Mapping[str, Callable[[float], Rows]]:
        """What makes the rows by "detection", "frame" and the like, for a `score`. -inf stands for none."""

    @abstractmethod
    def at(self, score: float | None) -> Sheet:
        """Precision, recall and F1 by class, at that threshold or at the best."""

    @abstractmethod
    def subset(self, units: Tensor) -> tuple[Scores, int]:
        """The scores of some rising units, with their evidence, and their number of frames."""

    @abstractmethod
    def show(self, frame: object, score: float | None) -> list[Picture]:
        """The views of one frame."""

    def film(self, name: object, score: float | None) -> list[Picture] | None:
        """A picture of each frame, if `name` is a sequence."""
        return None

    @abstractmethod
    def finds(self) -> Finds: ...

    @abstractmethod
    def side_by_side(self, other: "Analysis", group: int) -> tuple[Picture, Picture]:
        """Where in a group of `finds` the other result loses to this one, in this one and in that."""

    def paper_columns(self) -> dict[str, str]:
        """The headings and metrics of a paper's table, where they are not the printed row with the headline."""
        return {}


def locate(ids: Iterable[object], known: Sequence[object], unit: str) -> list[int]:
    """The places of some ids. A number and its digits name the same, with or without leading zeros."""

    def plain(name: object) -> str:
        text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        return text.lstrip("0") or "0" if text.isdecimal() else text.casefold()

    exact, loose = {str(name): place for place, name in enumerate(known)}, dict[str, int]()
    for place, name in enumerate(known):
        loose[plain(name)] = -1 if plain(name) in loose else place
    names = (name.tolist() if hasattr(name, "tolist") else name for name in ids)
    places = [(name, exact.get(str(name), loose.get(plain(name), -1))) for name in names]
    if unknown := [repr(name) for name, place in places if place < 0]:
        raise OptionError(f"The result has no {listing(unknown, 5)} among its {unit}, which are {listing(known, 3)}.")
    return [place for _, place in places]


def _pr_series(curve: Curve, value: float) -> Series:
    """A curve with a point for every detection, as its envelope at 201 recalls."""
    recall, precision = np.nan_to_num(curve["recall"]), np.nan_to_num(curve["precision"])
    if not len(recall):
        return Series("", [], [], value)
    levels = np.append(np.arange(0, recall[-1], 0.005), recall[-1])
    envelope = np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(recall, levels)]
    return Series("", np.append(levels, recall[-1]), np.append(envelope, 0), value)


def time_section(timings: Mapping[str, float], steps: Mapping[str, Mapping[str, float]]) -> Section:
    total = timings["total"]
    rows: list[list[Cell]] = [
        [stage, timings[stage], int(own["count"]), *(own[key] * 1000 for key in ("mean", "p95", "max"))]
        for stage, own in steps.items()
    ]
    slowest = max(steps, key=lambda stage: timings[stage])
    remedy = f": {_REMEDIES[slowest]}" if slowest in _REMEDIES else ""
    finding = f"The bottleneck is {slowest}, with {timings[slowest] / total:.0%} of {total:.2f} s{remedy}."
    columns = ["stage", "seconds", "steps", "mean ms", "95th percentile ms", "slowest ms"]
    return Section("Where the time went", [finding], [Sheet("time", columns, rows)], leads=False)
