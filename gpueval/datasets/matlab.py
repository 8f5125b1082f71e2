"""MATLAB files. A damaged one can crash SciPy's reader, so that runs in a process of its own."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from gpueval.errors import DataError
from gpueval.files import read_bytes

_READER = """
import io, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from scipy.io import loadmat
while sys.stdin.buffer.peek(1):
    data, name, simplify = pickle.load(sys.stdin.buffer)
    try:
        reply = pickle.dumps((loadmat(io.BytesIO(data), variable_names=[name], simplify_cells=simplify).get(name), ""))
    except Exception as error:
        reply = pickle.dumps((None, f"{type(error).__name__}: {error}"))
    sys.stdout.buffer.write(reply)
    sys.stdout.buffer.flush()
"""
_readers: ContextVar[list[Any] | None] = ContextVar("readers", default=None)


@contextlib.contextmanager
def one_reader() -> Iterator[list[Any]]:
    """Within this, all files share one process, which starts with the first."""
    if (started := _readers.get()) is not None:
        yield started
        return
    token = _readers.set(started := [])
    try:
        yield started
    finally:
        _readers.reset(token)
        for reader in started:
            reader.kill()
            reader.communicate()


def read_variable(path: Path, name: str, simplify: bool = False) -> Any:
    """None if the file lacks it."""
    data = read_bytes(path)
    with one_reader() as started:
        if not started:
            command, pipe = [sys.executable, "-I", "-c", _READER], subprocess.PIPE
            started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL))
            pickle.dump(sys.path, started[0].stdin)
        try:
            pickle.dump((data, name, simplify), started[0].stdin)
            started[0].stdin.flush()
            value, fault = pickle.load(started[0].stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            value, fault = None, "it crashed the reader"
    if fault:
        raise DataError(f"{path} is not a readable MATLAB file ({fault}). Copy it again, or save it with -v7.")
    return value
