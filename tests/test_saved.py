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
    assert result.curves and result.curves.keys() >= stored["curves"].keys() and result.benchmark in repr(result)

    # The headline, computed anew from the stored tables.
    analysis = result._analysis()
    again = analysis.resample(torch.ones(1, analysis.unit_count, dtype=torch.int64))
    assert again.item() == pytest.approx(next(iter(stored["metrics"].values())), abs=1e-9)

    assert analysis.plots() and result.diagnose().findings and len(result.to_pandas())
    frames = result.to_pandas("frame")
    assert result.subset(frames.iloc[:1, 0]).frames <= result.frames and result.to_latex()
    copy = gpueval.load_result(result.save(tmp_path))
    np.testing.assert_equal(copy.curves, result.curves)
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
def test_json_keeps_version_1_and_saving_moves_only_the_curves(folder, tmp_path):
    result = gpueval.load_result(folder)
    old, new = (json.loads(path.read_text()) for path in (folder / "result.json", result.save(tmp_path)))
    assert json.loads(result._encode()) == old | {"evidence": None}
    assert new == old | {"evidence": new["evidence"], "format_version": 2, "curves": {}}
    with np.load(folder / "evidence.npz") as archive:
        for table, names in SAVED_COLUMNS[json.loads(archive["about"].tobytes())["family"]].items():
            assert {key.split(".")[2] for key in archive if f".{table}." in key} == set(names.split())


def test_curves_outlive_the_tables_and_their_loss_is_explained(tmp_path):
    whole = gpueval.load_result(Path(__file__).parent / "saved/1/voc07")
    (tmp_path / "alone.json").write_bytes(whole._encode())
    path = gpueval.load_result(tmp_path / "alone.json").save(tmp_path / "again")
    np.testing.assert_equal(gpueval.load_result(path).curves, whole.curves)
    path.with_name("evidence.npz").unlink()
    bare = gpueval.load_result(path)
    assert bare.to_markdown() == whole.to_markdown()
    with pytest.raises(KeyError, match=r"evidence\.npz"):
        bare.curves[next(iter(whole.curves))]
