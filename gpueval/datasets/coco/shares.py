"""A large file of results, parsed by several processes, since msgspec holds the interpreter's lock.

They are bare interpreters and no forks, so neither the caller's threads nor the size of its memory matter. Each takes
the next share when it is free. The caller waits for none: a share that is late or lost it parses itself, which raises
if the fault is the file's.
"""

import contextlib
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from gpueval.datasets.coco import pieces
from gpueval.datasets.coco.pieces import SHARE_HEAD, Form, Packed
from gpueval.files import naming_failures
from gpueval.ops.threads import thread_count, threads_taken

_SHARE_BYTES = 1 << 20
_BYTES_FOR_A_PROCESS = 12 << 20  # about what is parsed while one starts
_MOST_SHARES = 256  # a ticket is one byte
_MOST_AHEAD = 4  # shares that the caller parses while an earlier one is late

# msgspec does without typing_extensions, whose import is a quarter of the start.
_RUN = (
    "import sys; sys.modules['typing_extensions'] = None; sys.path.append(sys.argv.pop(1)); sys.argv.pop(0); "
    "exec(open(sys.argv[0], 'rb').read())"
)


@dataclass
class _Output:
    """The file to which a process adds its shares, by rising number."""

    descriptor: int
    taken: int = 0  # bytes

    def take(self, wanted: int) -> Packed | None:
        while (start := self.taken + SHARE_HEAD.size) <= (size := os.fstat(self.descriptor).st_size):
            # Reading would move the position at which the process writes.
            with mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ) as written:
                share, numbers, text = SHARE_HEAD.unpack_from(written, self.taken)
                if share > wanted or (end := start + numbers + text) > size:
                    break
                self.taken = end
                if share == wanted:
                    return written[start : start + numbers], written[start + numbers : end]
        return None


class Shares(contextlib.ExitStack):
    """Other processes are at work on a large file from the making of this until its closing."""

    def __init__(self, path: Path, size: int, form: Form) -> None:
        super().__init__()
        self.path, self.size, self.form = path, size, form
        self._outputs: list[_Output] = []
        processes = min(thread_count(torch.device("cpu"), "torch") - 1, size // _BYTES_FOR_A_PROCESS)
        if processes and Path(sys.executable or "").name.lower().startswith("python"):  # no frozen application
            with contextlib.suppress(OSError):
                self._start(processes)

    def __iter__(self) -> Iterator[Packed]:
        """In the file's order. Each may be overwritten by the next, and the last closes this."""
        with self, naming_failures("read", self.path):
            yield from self._shared() if self._outputs else pieces.packed_file(str(self.path), self.form)

    def _shared(self) -> Iterator[Packed]:
        ahead: dict[int, Packed] = {}
        for share in range(len(self._bounds) - 1):
            while not (packed := ahead.pop(share, None) or self._from_others(share)):
                ticket = len(ahead) < _MOST_AHEAD and os.read(self._tickets, 1)
                own = ticket[0] if ticket else share
                ahead[own] = pieces.packed_share(str(self.path), self.form, *self._bounds[own : own + 2])
            yield packed

    def _from_others(self, share: int) -> Packed | None:
        return next(filter(None, (output.take(share) for output in self._outputs)), None)

    def _start(self, processes: int) -> None:
        self._bounds = [0, *_commas(self.path, self.size), sys.maxsize]
        self._tickets, source = os.pipe()
        self.callback(os.close, self._tickets)
        with open(source, "wb") as pipe:
            pipe.write(bytes(range(len(self._bounds) - 1)))
        self.enter_context(threads_taken())  # torch's own would wait for a core
        # Without `site` it starts sooner, and finds only msgspec and what lies beside that.
        command = [sys.executable, "-I", "-S", "-c", _RUN, str(Path(msgspec.__file__).parents[1]), pieces.__file__]
        command += map(str, (self.path, *self.form, *self._bounds))
        for _ in range(processes):
            output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            process = subprocess.Popen(command, stdin=self._tickets, stdout=output, stderr=subprocess.DEVNULL)
            self.callback(self.enter_context(process).kill)
            self._outputs.append(_Output(output.fileno()))


def _commas(path: Path, size: int) -> list[int]:
    """Where the shares meet."""
    commas, count = set(), min(size // _SHARE_BYTES, _MOST_SHARES)
    with open(path, "rb") as file:
        for share in range(1, count):
            near = file.seek(size * share // count)
            if gap := pieces.BETWEEN_RECORDS.search(file.read(pieces.PIECE_BYTES // 4)):
                commas.add(near + gap.start(1))
    return sorted(commas)
