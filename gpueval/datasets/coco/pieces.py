"""A JSON list of results, a piece at a time.

Run as a script, it parses shares of a file for `shares.py`. So it imports nothing slow, and nothing of gpueval.
"""

import codecs
import math
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from io import BufferedIOBase
from itertools import accumulate
from typing import Any

import msgspec

# The records of a piece of about this size stay in the cache, and memory does not pile up.
PIECE_BYTES = 1 << 17
BETWEEN_RECORDS = re.compile(rb"\}\s*(,)\s*\{")
SHARE_HEAD = struct.Struct("3Q")  # a share's number, and the lengths of its two parts

Form = tuple[str, int]  # the key of a plain result's shape, and how many numbers that has
PLAIN_BOXES: Form = ("bbox", 4)
PLAIN_MASKS: Form = ("segmentation", 3)  # once packed: height, width and the length of the string
POSE_BUFFERS = "keypoints as buffers"  # a form's key, for a file that simdjson parses and packs as bare float64

Packed = tuple[bytes | bytearray, bytes]  # plain results, usually in MessagePack, and their masks' strings


@cache
def plain_results(form: Form) -> Any:
    """The usual results, in floats alone but for a mask's string. A pose's or a mask's missing box is NaN."""
    own: dict[str, Any] = {
        name: tuple[(float,) * width] if width > 1 else float  # type: ignore[misc]
        for name, width in plain_fields(form).items()
    }
    if form == PLAIN_MASKS:
        own["segmentation"] = msgspec.defstruct("Mask", [("size", tuple[float, float]), ("counts", str)], gc=False)
    fields = [(*field, (math.nan,) * 4) if field[0] == "bbox" != form[0] else field for field in own.items()]
    return list[msgspec.defstruct("PlainResult", fields, gc=False)]  # type: ignore[misc]


def plain_fields(form: Form) -> dict[str, int]:
    """How many numbers each has. This is the order of COCO's own examples, and msgspec is quickest if it agrees."""
    return dict([("image_id", 1), ("category_id", 1), form, ("score", 1), PLAIN_BOXES])


@cache
def field_ends(form: Form) -> list[int]:
    """Packed, all plain results have one layout. These are the bytes at which their fields end."""
    if form[0] == POSE_BUFFERS:
        return list(accumulate(8 * width for width in plain_fields(form).values()))
    sample = [(name, [0.0] * width if width > 1 else 0.0) for name, width in plain_fields(form).items()]
    return [len(msgspec.msgpack.encode(dict(sample[: field + 1]))) for field in range(len(sample))]


def packed(pieces: Iterable[list[Any]], form: Form) -> Iterator[Packed]:
    """Lists of plain results, which are used up. Each is overwritten by the next."""
    encode, buffer = msgspec.msgpack.Encoder().encode_into, bytearray()
    for records in pieces:
        strings = []
        for record in records if form == PLAIN_MASKS else ():
            (height, width), counts = record.segmentation.size, record.segmentation.counts
            record.segmentation = height, width, float(len(counts))
            strings.append(counts)
        encode(records, buffer)
        del records  # so that the next take the same memory, which is in the cache
        yield buffer, "".join(strings).encode("ascii")


def packed_file(path: str, form: Form, start: int = 0, stop: int = sys.maxsize) -> Iterator[Packed]:
    with open(path, "rb") as file:
        if form[0] == POSE_BUFFERS:
            yield from _packed_poses(cut(file, start, stop), form[1])
        else:
            yield from packed(map(msgspec.json.Decoder(plain_results(form)).decode, cut(file, start, stop)), form)


def _packed_poses(pieces: Iterable[memoryview], width: int) -> Iterator[Packed]:
    """With no Python object for a keypoint's number, which halves the time."""
    import simdjson

    parser, ids, rest, no_box = simdjson.Parser(), struct.Struct("2d").pack, struct.Struct("5d").pack, (math.nan,) * 4

    def pack(records: Any) -> bytes:
        parts: list[Any] = []
        for record in records:
            points = record["keypoints"]
            if len(points) != width or (numbers := points.as_buffer(of_type="d")).size != 8 * width:
                raise ValueError
            box = record["bbox"] if len(record) > 4 and "bbox" in record else no_box
            parts += ids(record["image_id"], record["category_id"]), numbers, rest(record["score"], *box)
        return b"".join(parts)

    try:
        for piece in pieces:
            if not isinstance(records := parser.parse(piece), simdjson.Array):
                raise ValueError
            numbers = pack(records)
            del records  # the parser is free only then
            yield numbers, b""
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, struct.error) as error:
        raise msgspec.DecodeError("These are no plain results.") from error


def packed_share(path: str, form: Form, start: int, stop: int) -> Packed:
    """In one piece."""
    numbers, strings = bytearray(), []
    for own, text in packed_file(path, form, start, stop):
        numbers += memoryview(own)[len(own) % field_ends(form)[-1] :]  # without the head of the list
        strings.append(text)
    return numbers, b"".join(strings)


def cut(file: BufferedIOBase, start: int = 0, stop: int = sys.maxsize) -> Iterator[memoryview]:
    """A JSON list of objects as several shorter lists. A cut inside an object gives a piece that does not parse.

    `start` and `stop` are the places of commas, or else the file's ends. Each piece is overwritten by the next.
    """
    if start:
        file.seek(start)
    buffer = bytearray(file.read(min(PIECE_BYTES, stop - start)))
    left = stop - start - len(buffer)
    if start:
        buffer[:1] = b"["
    elif buffer.startswith(codecs.BOM_UTF8):
        del buffer[:3]
    filled = len(buffer)
    while True:
        late = BETWEEN_RECORDS.search(buffer, filled - filled // 32, filled)
        if gap := late or BETWEEN_RECORDS.search(buffer, filled // 2, filled):
            buffer[comma := gap.start(1)] = ord("]")
            yield memoryview(buffer)[: comma + 1]
            buffer[: filled - comma], filled = b"[" + buffer[comma + 1 : filled], filled - comma
        else:
            buffer = buffer + bytes(len(buffer))
        if not (count := file.readinto(memoryview(buffer)[filled:][:left])):
            break
        filled, left = filled + count, left - count
    yield memoryview(buffer[:filled] + (b"" if left else b"]"))


def _write_shares(path: str, key: str, width: int, *bounds: int) -> None:
    """Each byte of the input, which other processes draw from too, is the number of a share to parse."""
    while ticket := os.read(0, 1):
        share = ticket[0]
        parts = packed_share(path, (key, width), bounds[share], bounds[share + 1])
        sys.stdout.buffer.writelines([SHARE_HEAD.pack(share, *map(len, parts)), *parts])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _write_shares(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
