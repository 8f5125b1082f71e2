"""Finished work on disk, so that a run that was killed can go on."""

import contextlib
import io
import json
import sys
import time
import uuid
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch

from gpueval.engine.ranks import Ranks
from gpueval.errors import OptionError, listing
from gpueval.files import write_file
from gpueval.structures.tables import AnyTable

_LONGEST_GAP_SECONDS = 30
_LIMIT = "limit setting"


@dataclass(frozen=True)
class Part(Generic[AnyTable]):
    """Finished units, and how they were run."""

    units: list[int]
    rows: AnyTable
    batch_size: int
    rounded: bool


class Journal:
    """Each rank writes parts on its own disk, and any rank that can see a part may bring it back."""

    def __init__(self, folder: Path, identity: dict[str, str], ranks: Ranks, resume: bool) -> None:
        self._folder, self._ranks, self._had_parent = folder / "unfinished", ranks, folder.exists()
        self._identity = ranks.exchange(identity)[0]
        self._pass = 0  # a run may go over its units more than once
        self._started = self._written = time.monotonic()
        if not resume:
            self._keep_longer_run()
            self._clear()
            ranks.exchange(None)

    def recover(self, empty: AnyTable) -> tuple[set[int], list[Part[AnyTable]]]:
        """Begin a pass: the units that any rank has on disk, and the parts that this rank contributes."""
        self._pass += 1
        parts = {path.name: part for path in self._folder.glob(f"{self._pass}-*.npz") if (part := _read(path))}
        for identity in (part["identity"] for part in parts.values()):
            if differing := [key for key in self._identity | identity if identity.get(key) != self._identity.get(key)]:
                raise self.refusal([key for key in differing if key != "data set"] or differing)  # it follows settings
        visible = self._ranks.exchange({name: part["units"].tolist() for name, part in parts.items()})
        done: set[int] = set()
        own = []
        for rank, offered in enumerate(visible):
            for name, units in sorted(offered.items()):
                if done.isdisjoint(units):
                    done.update(units)
                    if rank == self._ranks.rank:
                        part = parts[name]
                        rows = type(empty)(**{key: torch.from_numpy(part[f"column.{key}"]) for key in empty.columns()})
                        own.append(Part(units, rows.to(empty.device), int(part["batch_size"]), bool(part["rounded"])))
        return done, own

    def refusal(self, differing: Sequence[str]) -> OptionError:
        return OptionError(
            f"Cannot resume: the work in {self._folder} was done with another {listing(differing)}. "
            "Use another folder, or leave resume off to start afresh."
        )

    def is_due(self) -> bool:
        """Often at first and then seldom: writing makes the host wait for the GPU."""
        now = time.monotonic()
        return now - self._written >= min(_LONGEST_GAP_SECONDS, (now - self._started) / 4)

    def write(self, part: Part[AnyTable]) -> None:
        arrays: dict[str, Any] = {f"column.{key}": own.cpu().numpy() for key, own in part.rows.columns().items()}
        arrays |= {"units": np.array(part.units, np.int64), "batch_size": part.batch_size, "rounded": part.rounded}
        np.savez(buffer := io.BytesIO(), identity=json.dumps(self._identity), **arrays)
        write_file(self._folder / f"{self._pass}-{uuid.uuid4().hex}.npz", buffer.getvalue())
        self._written = time.monotonic()

    def discard(self) -> None:
        self._clear()
        if not self._had_parent:
            with contextlib.suppress(OSError):
                self._folder.parent.rmdir()

    def _keep_longer_run(self) -> None:
        part = next(filter(None, map(_read, self._folder.glob("1-*.npz"))), None)
        if part and int(self._identity.get(_LIMIT, sys.maxsize)) < int(part["identity"].get(_LIMIT, sys.maxsize)):
            raise OptionError(
                f"{self._folder} holds the unfinished work of a longer run, which this one with a limit would delete. "
                "Save elsewhere, or delete that folder."
            )

    def _clear(self) -> None:
        """Only our own parts, whole or cut off: the user may have a folder of this name."""
        with contextlib.suppress(OSError):
            for path in self._folder.glob(f"*-{'[0-9a-f]' * 32}.npz*"):
                path.unlink(missing_ok=True)
            self._folder.rmdir()


def _read(path: Path) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            part = dict(np.load(file, allow_pickle=False))
        return part | {"identity": json.loads(str(part["identity"]))}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None  # damaged, as by a power cut: its units are simply run again
