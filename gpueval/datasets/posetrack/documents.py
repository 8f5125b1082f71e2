"""One file of any year as its frames and a table of its people."""

import contextlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from gpueval.datasets.posetrack import schema
from gpueval.datasets.typed_json import convert, number_or_nan
from gpueval.errors import DataError, OptionError, listing
from gpueval.structures.joints import COUNT, JOINTS, Skeleton
from gpueval.structures.poses import NO_SCORE, NO_TRACK, People
from gpueval.structures.scores import Array
from gpueval.structures.tables import AnyTable

Polygon = tuple[Sequence[float], Sequence[float]]  # the x and the y of its corners

_CONTENT = schema.Document | list[schema.Annotation]
_WANTED = "`images` and `annotations`, a list of annotations, or an `annolist` with every number in a list of one"
_MOST_POINTS = 64  # of one person: every pose gets room for the longest list
_NO_BOX = (np.nan,) * 4


@dataclass(frozen=True)
class Listing:
    """The frames that a file speaks of."""

    source: str
    names: list[str]  # "" where there is none
    ids: list[int | None]
    complete: bool = True  # False for a flat list, which is silent about frames without people

    @classmethod
    def of_keys(cls, source: str, keys: Sequence[int | str]) -> tuple["Listing", list[int]]:
        """From one image id or name for each row. Also gives each row's place in the listing."""
        places: dict[int | str, int] = {}
        rows = [places.setdefault(_plain_key(key), len(places)) for key in keys]
        names = [key if isinstance(key, str) else "" for key in places]
        return cls(source, names, [None if isinstance(key, str) else key for key in places], complete=False), rows

    def label(self, frame: int) -> str:
        return self.names[frame] or (f"number {frame + 1}" if self.ids[frame] is None else f"id {self.ids[frame]}")


@dataclass(frozen=True)
class PoseFile:
    listing: Listing
    people: People  # in file order; `frame` is a place in the listing
    peopled: Array
    labelled: list[bool | None]
    polygons: list[list[Polygon]]
    notes: list[str] = field(default_factory=list)  # about the file as predictions


@schema.collector_paused()
def read_pose_file(path: Path, skeleton: Skeleton | None = None, is_truth: bool = False) -> PoseFile:
    """`skeleton` overrides the joint names of a file that has slots."""
    content = schema.parse_file(path, _CONTENT, _WANTED)
    if is_truth and isinstance(content, schema.Document) and content.images:  # a test split may have nothing else
        content.annotations = content.annotations or []
    return _tabulate(content, str(path), skeleton)


@schema.collector_paused()
def as_pose_file(content: object, skeleton: Skeleton | None, source: str = "The predictions") -> PoseFile:
    return _tabulate(convert(content, _CONTENT, source, _WANTED), source, skeleton)


def join(parts: Sequence[AnyTable]) -> AnyTable:
    """Tables of poses as one, sorted by frame."""
    spares = [part.columns()["spare"] for part in parts]
    slots = max(spare.shape[1] for spare in spares)
    padded = (torch.nn.functional.pad(s, (0, 0, 0, slots - s.shape[1]), value=torch.nan) for s in spares)
    rows = parts[0].cat([type(p)(**p.columns() | {"spare": s}) for p, s in zip(parts, padded, strict=True)])
    return rows.by_frame()


def repeated_track(frame: Array, track: Array) -> tuple[int, int] | None:
    """The first frame that has a track id twice, and that id."""
    order = np.lexsort((track, frame))
    frame, track = frame[order], track[order]
    again = np.flatnonzero((frame[1:] == frame[:-1]) & (track[1:] == track[:-1]) & (track[1:] != NO_TRACK))
    return (int(frame[again[0]]), int(track[again[0]])) if len(again) else None


def _tabulate(content: schema.Document | list[schema.Annotation], source: str, skeleton: Skeleton | None) -> PoseFile:
    if isinstance(content, list):
        content = schema.Document(annotations=content)
    if content.annolist is not None:
        return _from_annolist(content.annolist, source)
    if content.annotations is None:
        raise DataError(
            f"{source} has neither `annolist` nor `annotations`, so it is in no PoseTrack format. Poses keyed by "
            "image path, as PoseFlow's, can be given as a list of {image_id: path, keypoints, track_id}."
        )
    return _from_annotations(content, content.annotations, source, skeleton)


def _from_annolist(entries: list[schema.Entry], source: str) -> PoseFile:
    frames = Listing(source, [entry.image[0].name if entry.image else "" for entry in entries], [None] * len(entries))
    listed = [
        (frame, rect, rect.annopoints[0].point)
        for frame, entry in enumerate(entries)
        for rect in entry.annorect
        if rect.annopoints and rect.annopoints[0].point is not None
    ]
    frame = np.array([row[0] for row in listed], np.int64)
    flat = list(chain.from_iterable(row[2] for row in listed))
    sizes = np.array([len(row[2]) for row in listed], np.int64)
    if sizes.max(initial=0) > _MOST_POINTS:
        raise DataError(
            f"{source}, frame {frames.label(frame[sizes.argmax()])}: a person has {sizes.max():,} points, and the "
            f"limit is {_MOST_POINTS}. Give each person their own annorect, with the {COUNT} joints."
        )
    owner = np.repeat(np.arange(len(listed)), sizes)
    ids = _packed([point.id[0] if point.id else -1 for point in flat], "q")
    scores = [point.score[0] if point.score else NO_SCORE for point in flat]
    columns = ([point.x[0] for point in flat], [point.y[0] for point in flat], scores)
    values = np.stack([*map(_packed, columns), ids], 1)
    _require_finite(values, frame[owner], frames)

    scored = np.flatnonzero((ids >= 0) & (ids < COUNT))
    cells, first = owner[scored] * COUNT + ids[scored], np.full(len(listed) * COUNT, len(flat))
    np.minimum.at(first, cells, scored)
    points = np.vstack([values[:, :3], _NO_BOX[:3]]).take(first, 0).reshape(-1, COUNT, 3)
    others = np.delete(np.arange(len(flat)), first[first < len(flat)])
    slot = np.arange(len(others)) - np.searchsorted(owner[others], owner[others])
    spare = np.full((len(listed), slot.max(initial=-1) + 1, 4), np.nan)
    spare[owner[others], slot] = values[others]

    tracks = [rect.track_id[0] if rect.track_id else NO_TRACK for _, rect, _ in listed]
    heads = _boxes([_head(rect) for _, rect, _ in listed])
    notes = ["Points with an id outside 0..14 are not scored."] if len(scored) < len(flat) else []
    return PoseFile(
        frames,
        _people(frame, tracks, points, spare, heads, np.full_like(heads, np.nan)),
        np.array([bool(entry.annorect) for entry in entries], bool),
        [bool(entry.is_labeled[0]) if entry.is_labeled else None for entry in entries],
        [[_corners(region.point or []) for region in entry.ignore_regions] for entry in entries],
        notes,
    )


def _corners(points: list[schema.Point]) -> Polygon:
    return [point.x[0] for point in points], [point.y[0] for point in points]


def _from_annotations(
    document: schema.Document, rows: list[schema.Annotation], source: str, skeleton: Skeleton | None
) -> PoseFile:
    frames, places = Listing.of_keys(source, [row.image_id for row in rows])
    frame = np.array(places, np.int64)
    images = document.images or []
    if images:
        frames, frame = _within_images(frames, frame, images)
    notes: list[str] = []
    points = _slots_to_joints(rows, frame, frames, _skeleton(document, source, skeleton, notes), notes)
    heads, boxes = _boxes([row.bbox_head for row in rows]), _boxes([row.bbox for row in rows])
    for box in (heads, boxes):
        box[:, 2:] += box[:, :2]
    tracks = [NO_TRACK if row.track_id is None else row.track_id for row in rows]
    return PoseFile(
        frames,
        _people(frame, tracks, points, np.zeros((len(rows), 0, 4)), heads, boxes),
        np.bincount(frame, minlength=len(frames.names)) > 0,
        [image.is_labeled for image in images],
        [_polygons(image, source) for image in images],
        notes,
    )


def _polygons(image: schema.Image, source: str) -> list[Polygon]:
    xs, ys = image.ignore_regions_x, image.ignore_regions_y
    if list(map(len, xs)) != list(map(len, ys)):
        raise DataError(f"{source}, image id {image.id}: ignore_regions_x and ignore_regions_y differ in length.")
    return list(zip(xs, ys, strict=True))


def _within_images(mentioned: Listing, frame: Array, images: list[schema.Image]) -> tuple[Listing, Array]:
    source = mentioned.source
    listed, places = Listing.of_keys(source, [image.id for image in images])
    if len(listed.ids) < len(images):
        again = next(image.id for row, image in enumerate(images) if places[row] != row)
        raise DataError(f"{source} lists the image id {again} twice in `images`. Give each frame its own id.")
    place = {key: row for row, key in enumerate(zip(listed.names, listed.ids, strict=True))}
    keys = list(zip(mentioned.names, mentioned.ids, strict=True))
    if unknown := [mentioned.label(row) for row, key in enumerate(keys) if key not in place]:
        raise DataError(f"{source} has annotations of frames that its `images` lacks: {listing(unknown, 5)}. Add them.")
    files = (image.file_name if isinstance(image.file_name, str) else "" for image in images)
    names = [file or name for file, name in zip(files, listed.names, strict=True)]
    return replace(listed, names=names, complete=True), np.array([place[key] for key in keys], np.int64)[frame]


def _skeleton(document: schema.Document, source: str, given: Skeleton | None, notes: list[str]) -> Skeleton | None:
    # A saved file is in PoseTrack18's order, whatever the model's that `joints=` named.
    if given is None or document.generator == "gpueval":
        return _own_skeleton(document, source)
    with contextlib.suppress(DataError):
        if _own_skeleton(document, source) not in (None, given):
            notes.append("joints= overrides the other order that the results' own `categories` give.")
    return given


def _own_skeleton(document: schema.Document, source: str) -> Skeleton | None:
    if not document.categories or not document.categories[0].keypoints:
        return None
    try:
        return Skeleton.named(document.categories[0].keypoints)
    except OptionError as error:
        raise DataError(f"{source}, categories: {error} Correct them, or pass joints= (--joints).") from None


def _slots_to_joints(
    rows: list[schema.Annotation], frame: Array, frames: Listing, named: Skeleton | None, notes: list[str]
) -> Array:
    skeleton = named or Skeleton.named("posetrack18")
    slots = len(skeleton.names)
    for place, row in zip(frame, rows, strict=True):
        if len(row.keypoints) != 3 * slots or len(row.scores) not in (0, slots):
            raise DataError(
                f"{frames.source}, frame {frames.label(place)}: {slots} joints need {3 * slots} keypoints values and "
                f"{slots} scores, not {len(row.keypoints)} and {len(row.scores)}. "
                "For other joints, name them in categories or pass joints= (--joints)."
            )
    points = _matrix([row.keypoints for row in rows], 3 * slots).reshape(-1, slots, 3)
    absent, flags = (points == 0).all(2), points[..., 2]
    if any(row.scores for row in rows) or np.isin(flags, (0, 1, 2)).all():
        flags[:] = _matrix([row.scores or (NO_SCORE,) * slots for row in rows], slots)
    else:
        notes.append("There are no `scores`, so each joint's third value is its score, which poseval would not use.")
    points[absent] = 0
    _require_finite(points.reshape(-1, 3 * slots), frame, frames)
    points[absent] = np.nan

    known = skeleton.known(torch.from_numpy(points))
    if named is None:
        notes += skeleton.doubts(known)
    if rows and skeleton.inferred:
        lacking = " and ".join(JOINTS[joint] for joint in skeleton.inferred)
        notes.append(f"The poses have no {lacking}, so the shoulders and the nose were used to place them.")
    return skeleton.scored(known).numpy()


def _plain_key(key: int | str) -> int | str:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _packed(values: Sequence[float], code: str = "d") -> Array:
    """Several times quicker than `np.array`."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _matrix(rows: list[schema.Numbers], width: int) -> Array:
    return np.fromiter(chain.from_iterable(rows), np.float64, len(rows) * width).reshape(-1, width)


def _head(rect: schema.Rect) -> schema.Unused:
    return sum((side for side in (rect.x1, rect.y1, rect.x2, rect.y2) if isinstance(side, tuple)), ())


def _boxes(rows: list[schema.Unused]) -> Array:
    values = chain.from_iterable(row if isinstance(row, tuple) and len(row) == 4 else _NO_BOX for row in rows)
    return np.fromiter(map(number_or_nan, values), np.float64, 4 * len(rows)).reshape(-1, 4)


def _people(frame: Array, tracks: list[int], *columns: Array) -> People:
    return People(*map(torch.from_numpy, (frame, np.array(tracks, np.int64), *columns)))


def _require_finite(values: Array, frame: Array, frames: Listing) -> None:
    if not np.isfinite(values).all():
        first = frames.label(frame[np.isfinite(values).all(1).argmin()])
        raise DataError(f"{frames.source}, frame {first}: a joint holds NaN or infinity. Leave an absent joint out.")
