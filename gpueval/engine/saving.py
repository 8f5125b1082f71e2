"""The one guard on `save=`, and the record of what it wrote."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from gpueval.errors import DataError, listing
from gpueval.files import naming_failures, read_bytes, require_writable, staged, write_file

RESULT, EVIDENCE, REPORT, REPORT_FACTS = "result.json", "evidence.npz", "report.html", "report.json"
_RECORD, _LOCK = ".gpueval-files", ".gpueval-lock"
PATIENCE_SECONDS = 20  # for another process to finish writing its result
PAGE_MARK = b'<body class="gpueval">'
# A result's own files are told from a user's by their content, so that they can be copied without the record.
_MARKS = {
    RESULT: [b'"format_version"', b'"comparable"', b'"gpueval"'],
    EVIDENCE: [b"about.npy"],
    REPORT: [PAGE_MARK],
    REPORT_FACTS: [b'"sections"', b'"sheets"', b'"findings"'],
}


class _Written(msgspec.Struct):
    split: str
    checksums: list[int]  # the one before too, in case the run was killed while it moved files into place


class _Earlier(msgspec.Struct):
    split: str
    timings: dict[str, float]
    versions: dict[str, str]
    frames: int = 0
    metrics: dict[str, float | None] = {}
    details: dict[str, object] = {}


@contextlib.contextmanager
def locked(folder: Path, seconds: float = 0) -> Iterator[None]:
    """Keep other jobs from saving there. The system frees the lock of a job that is killed."""
    from filelock import FileLock, Timeout

    require_writable(folder)
    lock = FileLock(folder / _LOCK, timeout=seconds)
    with naming_failures("lock", folder):
        try:
            lock.acquire()
        except Timeout:
            raise DataError(f"Another job is saving to {folder}. Give each job a folder of its own.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def require_no_less(folder: Path, frames: int, details: Mapping[str, object]) -> None:
    """Raise if a result of part of a split would replace one of more frames. Sequences may be added one by one."""
    is_cut = details.get("limit") or details.get("subset")
    if not (is_cut or _of_some_sequences(details)) or not (earlier := _earlier(folder)):
        return
    if frames < earlier.frames and (is_cut or not _of_some_sequences(earlier.details)):
        raise DataError(
            f"Saving would replace the result of {earlier.frames:,} frames in {folder} with one of {frames:,}, "
            "a subset chosen by limit, sequences or subset(). Save elsewhere, or delete that folder."
        )


def _earlier(folder: Path) -> _Earlier | None:
    try:
        return msgspec.json.decode(read_bytes(folder / RESULT), type=_Earlier)
    except (DataError, msgspec.DecodeError):
        return None


def _of_some_sequences(details: Mapping[str, object]) -> bool:
    return "sequences=" in str(details.get("options"))


def require_own(folder: Path, files: Iterable[Path] = (), split: str | None = None) -> None:
    """Raise if saving would replace a result's or these files, unless gpueval wrote them, and for `split` if given."""
    with naming_failures("write to", folder):
        for name, marks in _MARKS.items():
            if (folder / name).is_file() and not all(map(read_bytes(folder / name).__contains__, marks)):
                raise foreign_file(folder / name)
        present = [path for path in files if path.is_file()]
    record = _read_record(folder, present)
    for path in present:
        own = record.get(path.relative_to(folder).as_posix())
        if own is None:
            raise foreign_file(path)
        if _checksum(path) not in own.checksums:
            raise DataError(f"Saving would replace {path}, which was changed after gpueval wrote it. Save elsewhere.")
        if split not in (None, own.split):
            raise DataError(f"Saving would replace {path}, a result of the split {own.split!r}. Save elsewhere.")


def save_files(folder: Path, write: Callable[[Path], list[str]], earlier: Sequence[Path], split: str) -> list[str]:
    """Have `write` fill a scratch folder, and move its files in. Any other `earlier` one is renamed. Gives warnings."""
    with staged(folder) as scratch:
        warnings = write(scratch)
        new = {folder / path.relative_to(scratch): _checksum(path) for path in scratch.rglob("*") if path.is_file()}
        present = [path for path in dict.fromkeys([*new, *earlier]) if path.is_file()]
        require_own(folder, present)
        record = _read_record(folder, present)
        for path, checksum in new.items():
            before = [_checksum(path)] if path.is_file() else []
            record[path.relative_to(folder).as_posix()] = _Written(split, [checksum, *before])
        write_file(folder / _RECORD, msgspec.json.encode(record))
        forget_saved(folder)
    return warnings + _rename_old(folder, [path for path in present if path not in new])


def holds_result(folder: Path, metrics: Mapping[str, float]) -> bool:
    saved = {name: None if math.isnan(own) else own for name, own in metrics.items()}
    return (earlier := _earlier(folder)) is not None and earlier.metrics == saved


def set_aside(folder: Path, metrics: Mapping[str, float]) -> list[str]:
    """Rename the files that an earlier run wrote, before a result with other metrics is saved beside them."""
    if holds_result(folder, metrics):
        return []
    written = ((folder / name, own) for name, own in _read_record(folder, []).items())
    present = ((path, own) for path, own in written if path.is_file() and folder.resolve() in path.resolve().parents)
    return _rename_old(folder, [path for path, own in present if _checksum(path) in own.checksums])


def _rename_old(folder: Path, old: Sequence[Path]) -> list[str]:
    with naming_failures("rename files in", folder):
        for path in old:
            free = (path.with_suffix(f".{number}.old" if number > 1 else ".old") for number in itertools.count(1))
            path.rename(next(own for own in free if not own.exists()))
    names = listing((path.name for path in old), 3)
    return [f"An earlier run's other files were renamed, and now end in .old: {names}."] * bool(old)


def forget_saved(folder: Path) -> None:
    """Remove an earlier result, which would misdescribe the files about to replace its own."""
    for name in _MARKS:
        (folder / name).unlink(missing_ok=True)


def _read_record(folder: Path, present: Sequence[Path]) -> dict[str, _Written]:
    """Version 0.1.0 kept none. There the files are ours if the result beside them comes from running a model."""
    with contextlib.suppress(DataError, msgspec.DecodeError):
        if (folder / _RECORD).exists():
            return msgspec.json.decode(read_bytes(folder / _RECORD), type=dict[str, _Written])
        run = _earlier(folder) if present else None
        if run and run.versions.get("gpueval") == "0.1.0" and "gathering" in run.timings and run.split != "validation":
            return {path.relative_to(folder).as_posix(): _Written(run.split, [_checksum(path)]) for path in present}
    return {}


def _checksum(path: Path) -> int:
    return zlib.crc32(read_bytes(path))


def foreign_file(path: Path) -> DataError:
    return DataError(f"Saving would replace {path}, which gpueval did not write. Save elsewhere.")
