"""COCO's results, from files and from memory, and back to a file."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from gpueval.datasets import typed_json
from gpueval.datasets.coco import masks as coco_masks
from gpueval.datasets.coco import records as coco_json
from gpueval.datasets.coco.annotations import Index
from gpueval.datasets.coco.pieces import (
    PLAIN_BOXES,
    PLAIN_MASKS,
    POSE_BUFFERS,
    Form,
    Packed,
    cut,
    packed,
    plain_results,
)
from gpueval.datasets.coco.records import Box, Numbering, Record, Segmentation, floats, show
from gpueval.datasets.coco.shares import Shares
from gpueval.datasets.predictions import as_tensor
from gpueval.datasets.split import file_stem, id_advice
from gpueval.errors import DataError, counted, listing
from gpueval.files import naming_failures, size_of, write_file
from gpueval.ops.masks import take
from gpueval.structures.coco import (
    BOXES,
    KEYPOINTS,
    MASKS,
    CocoDetections,
    CocoResults,
    Id,
    box_area,
    numbered,
    scored_boxes,
    scored_poses,
)
from gpueval.structures.masks import Masks, Strings

_SHORTEST_RECORD = len('{"image_id":1,"category_id":1,"bbox":[1,1,1,1],"score":1}')  # and a joint adds "1,1,1,"
_PIECE_RECORDS = 10_000
_HAS_SIMDJSON = find_spec("simdjson") is not None  # it has no wheels for Python 3.14
_NOT_QUICK = (msgspec.DecodeError, UnicodeError, RecursionError)
_NO_AREAS = torch.from_numpy(np.empty(0))
_COLUMNS: list[int | slice] = [0, 6, 5, slice(1, 5)]  # of a row of seven: image, category, score and box


CLASS_INDICES = "The category ids look like contiguous class indices from {}"
MAP_THEM = "Map them to the annotations' own ids, or for a model pass classes=[names by label]"


class _Result(Record):
    image_id: Id
    category_id: Id
    score: float


class _Boxed(_Result):
    bbox: Box


class _Sized(_Result, kw_only=True):
    bbox: list[float] | None = None
    area: float | None = None


class _Masked(_Sized):
    segmentation: Segmentation


class _Posed(_Sized):
    keypoints: list[float]


_Row = TypeVar("_Row")


class _Wrapped(Record, Generic[_Row]):
    annotations: list[_Row]
    images: Any = None
    categories: Any = None


_FORMS: dict[str, Any] = {
    BOXES: (list[_Boxed], _Wrapped[_Boxed]),
    MASKS: (list[_Masked], _Wrapped[_Masked]),
    KEYPOINTS: (list[_Posed], _Wrapped[_Posed]),
}
_KEYS = {BOXES: "bbox", MASKS: "segmentation", KEYPOINTS: "keypoints"}


def file_name(kind: str) -> str:
    return f"{kind}_results.json"


def _form(kind: str, joints: int) -> Form:
    return {BOXES: PLAIN_BOXES, MASKS: PLAIN_MASKS}.get(kind, ("keypoints", 3 * joints))


def _file_at(path: Path, kind: str) -> Path:
    return path / file_name(kind) if path.is_dir() else path


def read_ahead(path: Path, kind: str, joints: int) -> contextlib.AbstractContextManager[Shares | Path]:
    """What to give a `ResultReader`, which is left to name any fault."""
    with contextlib.suppress(DataError, OSError):
        if size := size_of(file := _file_at(path, kind)):
            key, width = _form(kind, joints)
            return Shares(file, size, (POSE_BUFFERS if kind == KEYPOINTS and _HAS_SIMDJSON else key, width))
    return contextlib.nullcontext(path)


class ResultReader:
    """Reads one set of results."""

    def __init__(self, index: Index, kind: str, joints: int) -> None:
        self.index, self.kind, self.joints = index, kind, joints * (kind == KEYPOINTS)
        self.frames, self.labels = Numbering(index.image_ids), Numbering(index.category_ids)
        self.source, self.warnings = "The results", list[str]()
        self.masks: Masks | None = None
        self.wanted = f"one list of results, each with image_id, category_id, score and {_KEYS[self.kind]}"
        self.listed, wrapped = _FORMS[self.kind]
        self.whole, self.form = self.listed | wrapped, _form(kind, joints)

    def read(self, given: Any) -> CocoResults:
        if isinstance(given, str | os.PathLike):
            with read_ahead(Path(given).expanduser(), self.kind, self.joints) as file:
                rows = self._from_file(file)
        elif isinstance(given, Shares):
            rows = self._from_file(given)
        elif isinstance(given, np.ndarray | Tensor):
            rows = self._from_array(given)
        else:
            rows = self._from_objects(given)
        return CocoResults(rows, list(self.labels), self.masks)

    def _from_file(self, file: Shares | Path) -> CocoDetections:
        """The quick ways serve a well-formed list. The last takes pipes and rarer forms, and says where a fault is."""
        path = file.path if isinstance(file, Shares) else _file_at(file, self.kind)
        self.source = str(path)
        if isinstance(file, Shares):
            most = file.size // (_SHORTEST_RECORD + 6 * max(self.joints - 1, 0))
            with contextlib.suppress(*_NOT_QUICK):
                if self._is_plain() and (rows := self._from_packed(file, file.form, most)) is not None:
                    return rows
            file.close()
            with contextlib.suppress(*_NOT_QUICK), naming_failures("read", path), open(path, "rb") as stream:
                return self._from_records(map(msgspec.json.Decoder(self.listed).decode, cut(stream)))
        content = typed_json.read_json(path, self.whole, self.wanted)
        return self._from_records(_in_pieces(self._unwrapped(content)))

    def _from_objects(self, given: object) -> CocoDetections:
        content = getattr(given, "dataset", given)
        if not isinstance(content, list | tuple | Mapping):
            raise DataError(f"Cannot score the type {type(given).__name__}. Pass a file, an array, or {self.wanted}.")
        if isinstance(content, list) and (content is given or self.kind == BOXES):
            with contextlib.suppress(msgspec.ValidationError, UnicodeEncodeError):
                is_plain = self._is_plain() and self.kind != MASKS  # whose counts are usually bytes here
                shape = plain_results(self.form) if is_plain else self.listed
                converted = (msgspec.convert(own, shape) for own in _in_pieces(content))
                if not is_plain:
                    return self._from_records(converted)
                if (rows := self._from_packed(packed(converted, self.form), self.form, len(content))) is not None:
                    return rows
        pieces = _in_pieces(self._unwrapped(typed_json.convert(content, self.whole, self.source, self.wanted)))
        # loadRes has given each result the area that it is judged by, and a box whether it had one or not.
        return self._from_records(pieces, trust_area=content is not given)

    def _unwrapped(self, content: Any) -> Any:
        """Results that come as a whole data set say what their ids mean."""
        if not isinstance(content, _Wrapped):
            return content
        files = dict(zip(self.index.file_names, self.index.image_ids, strict=True))
        names = dict(zip(self.index.names, self.index.category_ids, strict=True))
        self.warnings += _other_ids(content.images, "file_name", files, "image", file_stem)
        self.warnings += _other_ids(content.categories, "name", names, "category", str.casefold)
        return content.annotations

    def _is_plain(self) -> bool:
        """Whether the ids can be held in floats."""
        return self.frames.fits_floats() and self.labels.fits_floats()

    def _from_packed(self, parts: Iterable[Packed], form: Form, most: int) -> CocoDetections | None:
        """None if only some results have a box, or a mask's size is not its image's."""
        (image_ids, category_ids, shape, score, *stated), text = coco_json.plain_columns(parts, form, most)
        frame, label = self._numbered(image_ids, category_ids)
        if self.kind == BOXES:
            return scored_boxes(frame, label, score, shape)
        missing = stated[0][:, 0].isnan()
        if missing.any() != missing.all():
            return None
        if self.kind == KEYPOINTS:
            rows = scored_poses(frame, label, score, shape.view(-1, self.joints, 3))
        elif self.index.has_sizes(frame, shape[:, :2]):
            rows = self._masked(frame, label, score, Strings.in_buffer(text, shape[:, 2].long()))
        else:
            return None
        return rows if missing.all() else replace(rows, area=box_area(stated[0]))

    def _masked(self, frame: Tensor, label: Tensor, score: Tensor, strings: Strings) -> CocoDetections:
        size = self.index.size_column(frame)
        self.masks = coco_masks.to_masks(strings, size, lambda row: self._place(row, frame[row]))
        return CocoDetections(frame, label, score, self.masks.box, self.masks.area, numbered(frame))

    def _from_array(self, array: Any) -> CocoDetections:
        if self.kind != BOXES or (array.shape[1:] != (7,) and array.shape != (0,)):
            raise DataError(
                "An array of results must be for boxes, with rows of image_id, x, y, width, height, score, "
                f"category_id. Got the shape {list(array.shape)} for {self.kind}."
            )
        rows = as_tensor(array, self.source).double().reshape(-1, 7)
        image_ids, category_ids, score, box = (rows[:, own].contiguous() for own in _COLUMNS)
        return scored_boxes(*self._numbered(image_ids, category_ids), score, box)

    def _numbered(self, image_ids: Tensor, category_ids: Tensor) -> tuple[Tensor, Tensor]:
        frame, label = self.frames.of_numbers(image_ids), self.labels.of_numbers(category_ids)
        self._require_known_images()
        return frame, label

    def _from_records(self, pieces: Iterable[Sequence[Any]], trust_area: bool = False) -> CocoDetections:
        parts, text, done, boxed = [], bytearray(), 0, False
        for records in pieces:
            if records and not done:  # as in pycocotools, the first result decides for all
                boxed = self.kind != BOXES and bool(records[0].bbox)
            parts.append(self._tabulate(records, done, text, boxed, trust_area and self.kind != BOXES))
            done += len(records)
        frame, label, score, shape, area = (torch.from_numpy(np.concatenate(own)) for own in zip(*parts, strict=True))
        if self.kind == BOXES:
            return scored_boxes(frame, label, score, shape)
        if self.kind == KEYPOINTS:
            rows = scored_poses(frame, label, score, shape)
        else:
            rows = self._masked(frame, label, score, Strings.in_buffer(text, shape))
        return replace(rows, area=area) if len(area) == len(rows) else rows

    def _tabulate(self, records: Sequence[Any], done: int, text: bytearray, boxed: bool, trust_area: bool) -> list[Any]:
        """Frame, label, score, shape, and the stated area or no rows.

        A mask's shape is the length of its string, which is added to `text`.
        """

        def place(row: int) -> str:
            return self._place(done + row, frame[row])

        frame, label = self.frames.of_records(records, "image_id"), self.labels.of_records(records, "category_id")
        self._require_known_images()
        if self.kind == BOXES:
            shape = floats(records, "bbox", 4).numpy()
        elif self.kind == KEYPOINTS:
            shape = coco_json.keypoints(records, self.joints, place).numpy()
        else:
            own, shape = coco_masks.to_text([record.segmentation for record in records], self.index.sizes(frame), place)
            text += own
        if not trust_area or (area := floats(records, "area")).isnan().any():
            if odd := boxed and [row for row, record in enumerate(records) if len(record.bbox or ()) != 4]:
                raise DataError(
                    f"{place(odd[0])} has no bbox of four numbers, but the first has. Give all one, or none."
                )
            area = box_area(floats(records, "bbox", 4)) if boxed else _NO_AREAS
        return [frame.numpy(), label.numpy(), floats(records, "score").numpy(), shape, area.numpy()]

    def _place(self, row: int, frame: Tensor) -> str:
        return f"{self.source}: result {row} (image {show(self.index.image_ids[int(frame)])})"

    def _require_known_images(self) -> None:
        if len(self.frames) > len(self.index.images):
            unknown, known = list(self.frames)[len(self.index.images) :], self.index.image_ids
            raise DataError(
                f"{self.source}: unknown image ids, such as {listing(map(show, unknown[:5]))}. The annotations have "
                f"ids such as {listing(map(show, known[:3]))}. {id_advice(unknown, known, self.index.file_names)}"
            )


def _other_ids(
    listed: object, field: str, ids: Mapping[Any, Id], kind: str, spelling: Callable[[str], str]
) -> list[str]:
    """The warning about records of the results whose `field` has another id in the annotations."""
    known: defaultdict[str, list[Id]] = defaultdict(list)
    for name in filter(None, ids):
        known[spelling(name)].append(ids[name])
    records = [own for own in listed if isinstance(own, Mapping)] if isinstance(listed, list | tuple) else []
    pairs = ((own.get(field), own.get("id"), known.get(spelling(str(own.get(field))))) for own in records)
    if not (odd := [(name, given, right[0]) for name, given, right in pairs if right and given not in right]):
        return []
    name, given, right = odd[0]
    return [
        f"The results' own list has {len(odd):,} other {kind} ids than the annotations: {name} is {show(given)} there "
        f"and {show(right)} here. Results pair by id, so give them the annotations' {kind} ids."
    ]


def _in_pieces(records: Sequence[Any]) -> list[Sequence[Any]]:
    return [records[first : first + _PIECE_RECORDS] for first in range(0, len(records) or 1, _PIECE_RECORDS)]


def write_results(folder: Path, results: CocoResults, index: Index, kind: str) -> None:
    """With every digit, and no box beside a mask or keypoints, so that the file scores as the rows do."""
    rows, masks, pieces = results.rows.to("cpu"), results.masks and results.masks.to("cpu"), []
    for first in range(0, len(rows), _PIECE_RECORDS):
        part = rows.take(torch.arange(first, min(first + _PIECE_RECORDS, len(rows))))
        images = [index.image_ids[frame] for frame in part.frame.tolist()]
        categories = [results.category_ids[label] for label in part.label.tolist()]
        columns = zip(images, categories, _shapes(part, masks, kind), part.score.tolist(), strict=True)
        records = [{"image_id": i, "category_id": c, _KEYS[kind]: shape, "score": s} for i, c, shape, s in columns]
        pieces.append(msgspec.json.encode(records)[1:-1])
    write_file(folder / file_name(kind), b"[%b]" % b",".join(pieces))


def _shapes(rows: CocoDetections, masks: Masks | None, kind: str) -> Sequence[Sequence[float] | Mapping[str, Any]]:
    if masks:
        columns = zip(masks.size[rows.shape].tolist(), take(masks.strings, rows.shape).split(), strict=True)
        return [{"size": size, "counts": counts.decode()} for size, counts in columns]
    return (rows.box if kind == BOXES else rows.shape.flatten(1)).tolist()


def unknown_categories(results: CocoResults, known: int) -> list[str]:
    """The warning about detections whose labels lie past the `known` ones."""
    if len(ids := results.category_ids) == known:
        return []
    counts = results.rows.label.bincount(minlength=len(ids)).tolist()
    used = {name for name, count in zip(ids, counts, strict=True) if count}
    if not (unknown := [show(name) for name in ids[known:] if name in used]):
        return []
    fitting = [first for first in (0, 1) if used <= set(range(first, first + known))]
    hint = f" {CLASS_INDICES.format(' or '.join(map(str, fitting)))}. {MAP_THEM}." if fitting else ""
    if not {show(name).strip("'") for name in ids[:known]}.isdisjoint(show(name).strip("'") for name in ids[known:]):
        hint = " An id that is a string differs from the number."
    return [f"Dropped {counted(sum(counts[known:]), 'detections')} of unknown category ids: {listing(unknown)}.{hint}"]
