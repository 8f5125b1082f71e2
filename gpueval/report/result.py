"""What `evaluate` and `score` return, and its file."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpueval.errors import DataError
from gpueval.files import PathLike, read_lines, write_file
from gpueval.protocols.scores import Curve, Layout
from gpueval.report.tables import Page, as_html, as_text

_FORMAT_VERSION = 1
_FILE_NAME = "result.json"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A benchmark's numbers, and how they were made. It prints as a table."""

    benchmark: str
    metrics: dict[str, float]  # fractions, NaN where undefined; the headline metric comes first
    curves: dict[str, Curve]  # such as curves["PR/cat"]["recall"]
    warnings: list[str]
    timings: dict[str, float]  # seconds in each stage, on the slowest rank
    split: str
    convention: str
    frames: int
    comparable: bool  # with published numbers: the whole official split, at the official settings
    details: dict[str, Any]  # the benchmark's other settings and counts
    device: str
    backend: str
    versions: dict[str, str]
    _layouts: list[Layout] = field(default_factory=list)

    def save(self, folder: PathLike) -> Path:
        """Write `result.json` into the folder, and return its path."""
        path = Path(folder).expanduser() / _FILE_NAME
        write_file(path, encode(self))
        return path

    def __repr__(self) -> str:
        return as_text(self._page())

    def _repr_html_(self) -> str:
        return as_html(self._page())

    def _page(self) -> Page:
        title = f"{self.benchmark} {self.split}, {self.frames:,} frames, {self.convention} rules"
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.timings.items() if stage != "total")
        footer = [f"{self.device}, {self.backend} backend, {self.timings['total']:.2f} s ({stages})"]
        if not self.comparable:
            footer.append("Not comparable with published numbers.")
        return Page(title, self._layouts, self.metrics, footer + [f"Warning: {text}" for text in self.warnings])


def encode(result: Result) -> bytes:
    """Strict JSON, in which null stands for NaN."""
    content = {field.name.lstrip("_"): getattr(result, field.name) for field in fields(result)}
    content["curves"] = content.pop("curves")  # last, as the bulk of the file
    return msgspec.json.encode({"format_version": _FORMAT_VERSION} | content, enc_hook=lambda array: array.tolist())


class _Version(msgspec.Struct):
    format_version: int


class _Stored(msgspec.Struct):
    benchmark: str
    metrics: dict[str, float | None]
    curves: dict[str, dict[str, list[float | None]]]
    warnings: list[str]
    timings: dict[str, float]
    split: str
    convention: str
    frames: int
    comparable: bool
    details: dict[str, Any]
    device: str
    backend: str
    versions: dict[str, str]
    layouts: list[Layout]


def load_result(path: PathLike) -> Result:
    """Read a saved result, from its file or from the folder that holds `result.json`."""
    path = Path(path).expanduser()
    path = path / _FILE_NAME if path.is_dir() else path
    text = "\n".join(read_lines(path))
    try:
        version = msgspec.json.decode(text, type=_Version).format_version
        if version != _FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}, not {_FORMAT_VERSION}. Upgrade gpueval to read it.")
        content = msgspec.structs.asdict(msgspec.json.decode(text, type=_Stored))
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is not a whole gpueval result: {error}.") from None
    content["metrics"] = {name: np.nan if value is None else value for name, value in content["metrics"].items()}
    content["curves"] = {
        name: {axis: np.array(values, np.float64) for axis, values in curve.items()}
        for name, curve in content["curves"].items()
    }
    return Result(_layouts=content.pop("layouts"), **content)
