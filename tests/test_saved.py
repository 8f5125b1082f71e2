"""`saved/<format version>/` holds results of made-up data as that version wrote them. Never write them again."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gpueval
from gpueval.structures.evidence import SAVED_COLUMNS, Evidence
from gpueval.structures.tables import Objects


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("saved/*/*")), ids=lambda path: path.name)
def test_a_saved_result_opens_whole(folder, tmp_path):
    stored, result = json.loads((folder / "result.json").read_text()), gpueval.load_result(folder)
    assert {name: None if np.isnan(value) else value for name, value in result.metrics.items()} == stored["metrics"]
    assert result.curves.keys() == stored["curves"].keys() and result.benchmark in repr(result)

    # The headline, computed anew from the stored tables.
    analysis = result._analysis()
    again = analysis.resample(torch.ones(1, analysis.unit_count, dtype=torch.int64))
    assert again.item() == pytest.approx(next(iter(stored["metrics"].values())), abs=1e-9)

    assert analysis.plots() and result.diagnose().findings and len(result.to_pandas())
    copy = gpueval.load_result(result.save(tmp_path))
    assert gpueval.compare(result, copy, replicates=2).tables["ranking"][1]["difference"] == 0


def test_a_new_field_of_a_table_changes_neither_the_archive_nor_the_digest():
    @dataclasses.dataclass(frozen=True)
    class Wider(Objects):
        note: torch.Tensor

    columns = torch.arange(2), torch.arange(2), torch.rand(2, 4), torch.ones(2).bool()
    plain, wider = (
        Evidence.of("voc", {"objects": own}, {}, {}) for own in (Objects(*columns), Wider(*columns, columns[0]))
    )
    assert plain.truth_digest() == wider.truth_digest() and list(wider.truth["objects"]) == list(plain.truth["objects"])


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("saved/1/*")), ids=lambda path: path.name)
def test_version_1_is_still_what_is_written(folder, tmp_path):
    old, new = (
        json.loads(path.read_text()) for path in (folder / "result.json", gpueval.load_result(folder).save(tmp_path))
    )
    assert new | {"evidence": None} == old | {"evidence": None}
    with np.load(folder / "evidence.npz") as archive:
        for table, names in SAVED_COLUMNS[json.loads(archive["about"].tobytes())["family"]].items():
            assert {key.split(".")[2] for key in archive if f".{table}." in key} == set(names.split())
