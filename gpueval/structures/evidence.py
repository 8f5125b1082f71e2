"""The tables behind a result, from which it can be explained without the model or the data set."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gpueval.structures.tables import Table

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class Evidence:
    """Saved results hold these, so the names of tables, columns and keys are part of the file format."""

    family: str  # the module in gpueval.analysis
    truth: dict[str, Columns]
    predicted: dict[str, Columns]
    settings: dict[str, Any]  # JSON values that two results must share to be compared
    facts: dict[str, Any] = field(default_factory=dict)  # other JSON values, such as where the images are

    @classmethod
    def of(
        cls,
        family: str,
        truth: Mapping[str, Table | Columns],
        predicted: Mapping[str, Table | Columns],
        settings: dict[str, Any],
        **facts: Any,
    ) -> "Evidence":
        """Moves the tables to the host, so that kept results do not fill a GPU."""

        def on_host(tables: Mapping[str, Table | Columns]) -> dict[str, Columns]:
            own = {name: table.columns() if isinstance(table, Table) else table for name, table in tables.items()}
            return {name: {key: column.to("cpu") for key, column in columns.items()} for name, columns in own.items()}

        return cls(family, on_host(truth), on_host(predicted), settings, facts)

    def truth_digest(self) -> str:
        digest = hashlib.sha256()
        for _, columns in sorted(self.truth.items()):
            for _, column in sorted(columns.items()):
                digest.update(f"{tuple(column.shape)}".encode() + column.numpy().tobytes())
        return digest.hexdigest()
