"""Cutting large images into overlapping tiles as they stream, and merging what a model finds on those."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gpueval.datasets.images import Image, read_large_bgr
from gpueval.datasets.predictions import send
from gpueval.engine.session import Session
from gpueval.engine.work import Piece
from gpueval.limits import require_frame_sizes
from gpueval.ops.backend import scoring_backend
from gpueval.ops.nms import batched_nms
from gpueval.ops.polygons import polygon_nms
from gpueval.structures.tables import Detections


class Tile(NamedTuple):
    frame: int
    left: int
    top: int


@dataclass(frozen=True)
class Tiling:
    side: int
    overlap: int
    merge_threshold: float

    def starts(self, length: int) -> list[int]:
        """As in DOTA's devkit, the last tile is moved back to end at the edge."""
        last = max(length - self.side, 0)
        return [*range(0, last, self.side - self.overlap), last]

    def cut(self, frame: int, height: int, width: int) -> list[Tile]:
        return [Tile(frame, left, top) for left in self.starts(width) for top in self.starts(height)]


class TileFiles(Dataset[Any]):
    """Each tile's RGB pixels, as `prepare` returns them. An image's tiles are neighbours, so one image is held."""

    def __init__(
        self, paths: Sequence[Path], tiles: Sequence[Tile], side: int, prepare: Callable[[Image], object], exif: bool
    ) -> None:
        self.paths, self.tiles, self.side, self.prepare, self.exif = paths, tiles, side, prepare, exif
        self._held: dict[int, Image] = {}

    def __getitem__(self, index: int) -> object:
        import cv2

        frame, left, top = self.tiles[index]
        if frame not in self._held:
            self._held.clear()  # first, so that two never share the memory
            self._held[frame] = read_large_bgr(self.paths[frame], self.exif)
        part = self._held[frame][top : top + self.side, left : left + self.side]
        pixels = np.zeros((self.side, self.side, 3), np.uint8)
        pixels[: part.shape[0], : part.shape[1]] = cv2.cvtColor(part, cv2.COLOR_BGR2RGB)
        return self.prepare(pixels)


class TilePlaces:
    """Takes the pieces of a run over `tiles`, in which a row's `frame` is its tile's number, back to the images."""

    def __init__(self, tiles: Sequence[Tile], device: torch.device) -> None:
        self.tiles, self.table = tiles, send(torch.tensor(tiles, dtype=torch.int64, device="cpu").view(-1, 3), device)

    def moved(self, rows: Any) -> Any:
        own = self.table.index_select(0, rows.frame)
        return replace(rows, frame=own[:, 0], box=rows.box + own[:, 1:].repeat(1, rows.box.shape[1] // 2))

    def whole_images(self, pieces: Iterable[Piece[Any]]) -> Generator[Piece[Any], None, None]:
        """From pieces with `moved` rows. The rows of an unfinished image wait, by a mask that needs no host read."""
        tables: list[Any] = []
        masks: list[Tensor] = []
        for piece in pieces:
            end, rows = piece.units[-1] + 1, piece.rows
            unfinished = self.tiles[end].frame if end < len(self.tiles) else -1
            tables.append(rows)
            masks.append(torch.ones_like(rows.frame, dtype=torch.bool) if piece.real is None else piece.real)
            if finished := sorted({self.tiles[tile].frame for tile in piece.units} - {unfinished}):
                joined = rows.cat(tables)
                yield Piece(finished, joined, torch.cat(masks) & (joined.frame != unfinished))
                tables, masks = [rows], [masks[-1] & (rows.frame == unfinished)]


def survivors(rows: Detections, names: Sequence[object], threshold: float, session: Session) -> Tensor:
    """A mask of the rows that NMS keeps in each image and class."""
    require_frame_sizes(rows.frame, rows.frame[:0], names)
    labels, label = rows.label.unique(return_inverse=True)
    nms = polygon_nms if rows.box.shape[1] == 8 else batched_nms
    backend = scoring_backend(session.backend, session.device, len(rows))
    kept = nms(rows.box, rows.score, rows.frame * len(labels) + label, threshold, backend=backend)
    return torch.zeros_like(rows.frame, dtype=torch.bool).index_fill_(0, kept, True)
