"""Reading and writing, with errors that name the file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpueval.errors import DataError, printable
from gpueval.limits import FILE_BYTES

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def naming_failures(verb: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot {verb} {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}). If it is text, save it as UTF-8.") from error
    except ValueError as error:
        if "\0" not in str(path):
            raise
        raise DataError(f"Cannot {verb} {path!r}: the name holds a null character.") from error


def read_bytes(path: PathLike) -> bytes:
    with naming_failures("read", path), open(path, "rb", buffering=0) as file:
        _require_size(path, os.fstat(file.fileno()).st_size)
        return file.readall()


def read_lines(path: Path) -> list[str]:
    size_of(path)
    with naming_failures("read", path):
        return path.read_text(encoding="utf-8-sig").split("\n")


def read_text(path: PathLike) -> str:
    """With its line ends as they are."""
    data = read_bytes(path)
    with naming_failures("read", path):
        return data.decode("utf-8-sig")


def size_of(path: Path) -> int:
    """In bytes. Raises past the limit."""
    with naming_failures("read", path):
        _require_size(path, size := path.stat().st_size)
    return size


def _require_size(path: PathLike, size: int) -> None:
    if size > FILE_BYTES:
        raise DataError(f"{path} is larger than the limit of {FILE_BYTES >> 30} GiB. Check that it is the right file.")


def write_file(path: Path, content: str | bytes) -> None:
    """Write beside the target and rename, so that a file is either whole or as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with naming_failures("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(printable(content).encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` only when all are written, so a full disk mixes no two runs."""
    with naming_failures("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            yield Path(scratch)
            for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
                place = folder / file.relative_to(scratch)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)


def require_writable(folder: Path) -> None:
    with naming_failures("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
