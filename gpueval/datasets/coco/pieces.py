"""A JSON list of results, a piece at a time.

Run as a script, it parses one share of a file for `shares.py`. So it imports nothing slow, and nothing of gpueval.
"""

import codecs
import math
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from io import BufferedIOBase
from typing import Any

import msgspec

# The records of a piece of about this size stay in the cache, and memory does not pile up.
PIECE_BYTES = 1 << 17
BETWEEN_RECORDS = re.compile(rb"\}\s*(,)\s*\{")
DONE = b"done"  # in place of the exit status, which a caller that ignores SIGCHLD always sees as 0


@cache
def plain_results(joints: int) -> Any:
    """The usual results for boxes, or for poses of so many joints, in floats alone. A pose's missing box is NaN."""
    own = [(name, tuple[(float,) * width] if width > 1 else float) for name, width in plain_fields(joints).items()]  # type: ignore[misc]
    last = (*own[-1], (math.nan,) * 4) if joints else own[-1]
    return list[msgspec.defstruct("PlainResult", [*own[:-1], last], gc=False)]  # type: ignore[misc]


def plain_fields(joints: int) -> dict[str, int]:
    """How many numbers each has."""
    return {"image_id": 1, "category_id": 1, "score": 1, **({"keypoints": 3 * joints} if joints else {}), "bbox": 4}


@cache
def field_ends(joints: int) -> list[int]:
    """In MessagePack all plain results have one layout. These are the bytes at which their fields end."""
    sample = [(name, [0.0] * width if width > 1 else 0.0) for name, width in plain_fields(joints).items()]
    return [len(msgspec.msgpack.encode(dict(sample[: field + 1]))) for field in range(len(sample))]


def packed(pieces: Iterable[list[object]]) -> Iterator[bytearray]:
    """Lists of plain results in MessagePack. Each is overwritten by the next."""
    encode, buffer = msgspec.msgpack.Encoder().encode_into, bytearray()
    for records in pieces:
        encode(records, buffer)
        del records  # so that the next take the same memory, which is in the cache
        yield buffer


def packed_share(path: str, start: int, stop: int, joints: int) -> Iterator[bytearray]:
    with open(path, "rb") as file:
        yield from packed(map(msgspec.json.Decoder(plain_results(joints)).decode, cut(file, start, stop)))


def cut(file: BufferedIOBase, start: int = 0, stop: int = sys.maxsize) -> Iterator[memoryview]:
    """A JSON list of objects as several shorter lists. A cut inside an object gives a piece that does not parse.

    `start` and `stop` are the places of commas, or else the file's ends. Each piece is overwritten by the next.
    """
    if start:
        file.seek(start)
    buffer = bytearray(file.read(min(PIECE_BYTES, stop - start)))
    left = stop - start - len(buffer)
    buffer = bytearray(b"[" + buffer[1:]) if start else buffer.removeprefix(codecs.BOM_UTF8)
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


def _write_share(path: str, start: int, stop: int, joints: int) -> None:
    for own in packed_share(path, start, stop, joints):
        sys.stdout.buffer.write(own[len(own) % field_ends(joints)[-1] :])  # without the head of the list
    sys.stdout.buffer.flush()
    sys.stderr.buffer.write(DONE)


if __name__ == "__main__":
    _write_share(sys.argv[1], *map(int, sys.argv[2:]))
