"""VOT2020's rows, which may also be masks and polygons of any number of vertices: text, binary, or in memory."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from gpueval.datasets.tracking.rows import SHAPES_OR_MARKERS, Rows, parse_rows, read_plain, rows_from
from gpueval.errors import DataError
from gpueval.files import read_bytes
from gpueval.ops.run_lengths import find_runs
from gpueval.structures.scores import Array
from gpueval.structures.tracks import BOX, CONTOUR, FIRST_POINT, MASK, POINT_COUNT, POLYGON, SKIPPED, STRIDE

_FAR = 1 << 30
_BINARY_START = struct.pack("<h", 1)


def decode_masks(codes: Sequence[Any], place: Callable[[int], str], drops_first_column: bool = True) -> Rows:
    """Each code is a patch's x, y, width and height, and its run lengths, row by row and zeros first.

    In text, the toolkit takes a mask for empty unless it has a pixel outside the patch's first column.
    """
    patch = np.array([own[:4] for own in codes], np.int64).reshape(-1, 4)
    counts = np.array([len(own) - 4 for own in codes])
    lengths = np.concatenate([np.asarray(own[4:], np.int64) for own in codes])
    owner, index = _expanded(counts)
    ends = lengths.cumsum()
    ends -= (ends - lengths)[np.arange(len(owner)) - index]
    faults: Any = ((patch[:, 2:] < 0) | (patch[:, 2:] > 2 * STRIDE) | (np.abs(patch[:, :2]) > _FAR)).any(1)
    area = patch[:, 2:].prod(1)[owner]
    faults[owner[(lengths < 0) | (lengths > area) | (ends > area)]] = True
    if faults.any():
        raise DataError(f"{place(int(faults.argmax()))}: the mask's run lengths do not fit its width and height.")

    inside = np.flatnonzero((index & 1) & (lengths > 0))
    owner, end, width = owner[inside], ends[inside], patch[owner[inside], 2]
    start = end - lengths[inside]
    run, line = _expanded((end - 1) // width - start // width + 1)  # a run may go on in the next lines
    owner, width = owner[run], width[run]
    y = start[run] // width + line
    left, right = (start[run] - y * width).clip(min=0), np.minimum(end[run] - y * width, width)
    if drops_first_column:
        kept = np.bincount(owner, right > 1, len(patch))[owner] > 0
        owner, y, left, right = owner[kept], y[kept], left[kept], right[kept]
    y, left, right = y + patch[owner, 1], left + patch[owner, 0], right + patch[owner, 0]

    region, sizes = np.zeros((len(patch), POLYGON)), np.bincount(owner, minlength=len(patch))
    filled, firsts = sizes > 0, sizes.cumsum() - sizes
    region[filled, :2] = np.minimum.reduceat(np.stack([left, y], 1), firsts[filled])
    region[filled, 2:BOX] = np.maximum.reduceat(np.stack([right, y + 1], 1), firsts[filled]) - region[filled, :2]
    region[:, FIRST_POINT], region[:, POINT_COUNT] = firsts, sizes
    # What lies outside every image keeps its place in the order, with no pixels.
    edges = np.stack([left, right], 1).clip(0, STRIDE - 1) + y[:, None] * STRIDE
    return Rows(np.full(len(patch), MASK, np.int8), region, points=edges.clip(0, STRIDE**2).astype(np.int32))


def _expanded(counts: Array) -> tuple[Array, Array]:
    """Each number as often as `counts` says, and the place of each copy."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def mask_codes(masks: Sequence[torch.Tensor], backend: str) -> list[Array]:
    """Of [H, W] masks on one device, in which a pixel above 0.5 is inside. Only the run lengths leave the device."""
    lengths, offsets = (own.cpu().numpy() for own in find_runs([(own > 0.5).T[None] for own in masks], backend))
    runs = np.split(lengths, offsets[1:-1])
    return [np.concatenate([[0, 0, *own.shape[::-1]], run]) for own, run in zip(masks, runs, strict=True)]


def _spans(rows: Rows, row: int) -> Array:
    first, count = rows.region[row, [FIRST_POINT, POINT_COUNT]].astype(int)
    assert rows.points is not None
    return rows.points[first : first + count].astype(np.int64)


def dense_mask(rows: Rows, row: int, width: int, height: int) -> Array:
    """uint8 [height, width], of a row that is a mask."""
    y, x = np.divmod(_spans(rows, row), STRIDE)
    changes = np.zeros((height + 1, width + 1), np.int8)
    np.add.at(changes, (y.clip(max=height), x.clip(max=width)), np.array([1, -1], np.int8))
    return changes[:-1, :-1].cumsum(1).astype(np.uint8)


def _contour(numbers: Sequence[float]) -> Rows:
    with np.errstate(over="ignore"):
        vertices = np.array(numbers, np.float32).reshape(-1, 2).round().astype(np.float64)
    if not np.isfinite(vertices).all():
        return Rows.of_boxes(np.full((1, BOX), np.nan))
    region = np.array([[*vertices.min(0), *np.ptp(vertices, axis=0) + 1, 0, len(vertices), 0, 0]])
    return Rows(np.array([CONTOUR], np.int8), region, points=vertices.clip(-_FAR, _FAR).astype(np.int32))


def _is_contour(count: int) -> bool:
    return count > BOX and count != POLYGON and count % 2 == 0


def _merged(
    plain: Rows, masks: dict[int, Any], contours: dict[int, Any], place: Callable[[int], str], is_text: bool = True
) -> Rows:
    """`plain` has a marker in the rows of the others."""
    if not masks and not contours:
        return plain
    rows, order = list(masks), np.arange(len(plain))
    decoded = [decode_masks(list(masks.values()), lambda own: place(rows[own]), is_text)] if masks else []
    order[[*masks, *contours]] = len(plain) + np.arange(len(masks) + len(contours))
    return Rows.cat([plain, *decoded, *map(_contour, contours.values())])[order]


def _mask_code(text: str, place: str) -> list[int]:
    try:
        code = msgspec.json.decode(f"[{text[1:].rstrip(', ')}]", type=list[int])
    except msgspec.DecodeError:
        code = []
    if len(code) < 4 or max(code) > 1 << 40 or min(code) < -_FAR:
        raise DataError(
            f"{place}: a mask is mX,Y,W,H and run lengths, whole numbers between commas, not {text[:60]!r}."
        )
    return code


def read_regions(path: Path) -> Rows:
    if path.suffix == ".bin":
        return _read_binary(path)
    lines = [line.strip() for line in read_plain(path).replace('"', "").split("\n")]
    numbers, masks, contours = [number for number, line in enumerate(lines) if line], {}, {}

    def place(row: int) -> str:
        return f"{path}, line {numbers[row] + 1}"

    for row, number in enumerate(numbers):
        if (line := lines[number])[0] == "m":
            masks[row], lines[number] = _mask_code(line, place(row)), str(SKIPPED)
        elif _is_contour(len(words := line.rstrip(",").split(","))) and ";" not in line:
            try:
                contours[row], lines[number] = list(map(float, words)), str(SKIPPED)
            except ValueError:
                raise DataError(f"{place(row)}: expected a polygon's numbers, but found {line[:100]!r}.") from None
    return _merged(parse_rows("\n".join(lines), SHAPES_OR_MARKERS, path), masks, contours, place)


def _read_binary(path: Path) -> Rows:
    data, at, plain, masks, contours = read_bytes(path), len(_BINARY_START), list[Any](), {}, {}

    def take(form: str) -> tuple[Any, ...]:
        nonlocal at
        values = struct.unpack_from(f"<{form}", data, at)
        at += struct.calcsize(f"<{form}")
        return values

    try:
        if not data.startswith(_BINARY_START):
            raise struct.error
        for row in range(take("I")[0]):
            (form,), numbers = take("B"), (SKIPPED,)
            if form == 3:
                *patch, count = take("hhHHH")
                masks[row] = [*patch, *take(f"{count}H")]
            elif form < 3:
                numbers = take("I" if form == 0 else "4f" if form == 1 else f"{2 * take('H')[0]}f")
            else:
                raise struct.error
            if _is_contour(len(numbers)):
                contours[row], numbers = numbers, (SKIPPED,)
            plain.append(list(numbers))
    except struct.error:
        raise DataError(f"{path} is not a whole result file of vot-toolkit: row {len(plain) + 1} is damaged.") from None
    rows = rows_from(plain, SHAPES_OR_MARKERS, str(path))
    return _merged(rows, masks, contours, lambda row: f"{path}, row {row + 1}", is_text=False)


def regions_from(values: Any, owner: str) -> Rows:
    """As `rows_from`. A mask is an [H, W] array, or its line of text."""
    if not isinstance(values, list | tuple):
        return rows_from(values, SHAPES_OR_MARKERS, owner)
    plain, masks, contours = list(values), dict[int, Any](), {}
    for row, value in enumerate(values):
        if isinstance(value, str) and value.startswith("m"):
            masks[row] = _mask_code(value.strip(), f"{owner}, row {row + 1}")
        elif getattr(value, "ndim", 0) == 2 and tuple(value.shape) != (4, 2):
            (masks[row],) = mask_codes([value if torch.is_tensor(value) else torch.from_numpy(value > 0.5)], "torch")
        elif isinstance(value, list | tuple) and _is_contour(len(value)) and all(map(np.isreal, value)):
            contours[row] = value
        else:
            continue
        plain[row] = SKIPPED
    return _merged(rows_from(plain, SHAPES_OR_MARKERS, owner), masks, contours, lambda row: f"{owner}, row {row + 1}")


def regions_text(rows: Rows) -> str:
    """Of a run, whose rows are markers, boxes, quadrilaterals and masks."""
    lines = rows.text().splitlines()
    for row in np.flatnonzero(rows.kind == MASK).tolist():
        x, y, width, height = rows.region[row, :BOX].astype(int).tolist()
        if width == 1:  # a patch of one column would be read as empty
            x, width = x - 1, 2
        line, column = np.divmod(_spans(rows, row), STRIDE)
        edges = ((line - y) * width + column - x).ravel()
        lengths = np.diff(edges, prepend=0, append=width * height).tolist()
        lines[row] = "m" + ",".join(map(str, [x, y, width, height, *(lengths if lengths[-1] else lengths[:-1] or [0])]))
    return "".join(f"{line}\n" for line in lines)
