"""A large file of boxes or poses, parsed by several processes, since msgspec holds the interpreter's lock.

They are bare interpreters and no forks, so neither the caller's threads nor the size of its memory matter.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import torch

from gpueval.datasets.coco import pieces
from gpueval.files import naming_failures
from gpueval.ops.threads import thread_count

_LEAST_SHARE = 12 << 20  # bytes
_HEAD_START = 10 << 20  # what this process parses while another starts

_READ_BYTES = 1 << 18
_RUN = "import sys; sys.path.append(sys.argv.pop(1)); sys.argv.pop(0); exec(open(sys.argv[0], 'rb').read())"

_Packed = Iterator[bytes | bytearray]


def packed_file(path: Path, size: int, joints: int) -> _Packed:
    """As `pieces.packed`. A share whose process fails is parsed here, which raises if the fault is the file's."""
    with naming_failures("read", path), contextlib.ExitStack() as stack:
        shares = [(str(path), *bounds, joints) for bounds in pairwise([0, *_commas(path, size), sys.maxsize])]
        others = [_started(stack, *share) for share in shares[1:]]
        for share, finished in zip(shares, [None, *others], strict=True):
            yield from (finished and finished()) or pieces.packed_share(*share)


def _commas(path: Path, size: int) -> list[int]:
    """Where the shares meet."""
    count = min(thread_count(torch.device("cpu"), "torch"), (size - _HEAD_START) // _LEAST_SHARE)
    if count < 2 or not Path(sys.executable or "").name.lower().startswith("python"):  # as in a frozen application
        return []
    commas = set()
    with open(path, "rb") as file:
        for share in range(1, count):
            near = file.seek(_HEAD_START + (size - _HEAD_START) * share // count)
            if gap := pieces.BETWEEN_RECORDS.search(file.read(pieces.PIECE_BYTES)):
                commas.add(near + gap.start(1))
    return sorted(commas)


def _started(
    stack: contextlib.ExitStack, path: str, start: int, stop: int, joints: int
) -> Callable[[], _Packed | None] | None:
    """What waits for a share's process and gives its output, or None where there can be no process."""
    # Without `site` it starts sooner, and finds only msgspec and what lies beside that.
    command = [sys.executable, "-I", "-S", "-c", _RUN, str(Path(msgspec.__file__).parents[1]), pieces.__file__]
    try:
        output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen([*command, path, *map(str, (start, stop, joints))], **streams))  # type: ignore[call-overload]
    except OSError:
        return None
    stack.callback(process.kill)

    def finished() -> _Packed | None:
        if process.communicate()[1] != pieces.DONE:
            return None
        output.seek(0)
        each = pieces.field_ends(joints)[-1]
        return iter(lambda: output.read((_READ_BYTES // each + 1) * each), b"")

    return finished
