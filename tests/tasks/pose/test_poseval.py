"""The stand-ins for poseval's functions. tests/toolkits compares them with poseval itself."""

import json
import warnings

import numpy as np
import pytest

import gpueval
from gpueval.compat import poseval
from gpueval.structures.joints import GROUPS, JOINTS
from tests.tasks.pose import data
from tests.tasks.pose.data import figure, frame


def load(files):
    return poseval.load_data_dir(["", files.annotations, files.write()])


@pytest.mark.parametrize(("seed", "year"), [(0, 17), (1, 17), (2, 17), (3, 18), (4, 18)])
def test_the_loaded_frames_score_as_their_files(make, seed, year):
    files = make(data.crowd(seed, 3, odd_points=year == 17), year)
    metrics, frames = files.score().metrics, load(files)
    ap, precision, recall = poseval.evaluateAP(*frames)
    tracking = poseval.evaluateTracking(*frames)
    assert ap.shape == (16, 1) and tracking["mota"].shape == (1, 16)
    names = ["AP", "pose_precision", "pose_recall", "MOTA", "MOTP", "precision", "recall"]
    for name, values in zip(names, [ap, precision, recall, *tracking.values()], strict=True):
        expected = [*(metrics[f"{name}/{joint}"] for joint in JOINTS), metrics.get(name, metrics["mAP"])]
        np.testing.assert_allclose(values.ravel(), 100 * np.array(expected), atol=1e-10)
    groups = [*(metrics[f"AP/{group}"] for group in GROUPS), metrics["mAP"]]
    np.testing.assert_allclose(poseval.getCum(ap), 100 * np.array(groups))


def test_frames_may_be_edited_before_they_are_scored(make, tmp_path):
    a, b = figure(0, 50, 50), figure(1, 150, 50, score=0.1)
    files = make([[frame([a], [a, b])] * 3 + [frame([], [a])], [frame([a], [a])] * 3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        truth, found = load(files)
        assert poseval.evaluateTracking(truth, found)["mota"][0, 15] == 50
    assert [own["seq_name"] for own in truth] == ["000000_test"] * 3 + ["000001_test"] * 3
    for own in found:
        own["annorect"] = [rect for rect in own["annorect"] if rect["annopoints"][0]["point"][0]["score"][0] > 0.5]
    out = tmp_path / "out"
    assert poseval.evaluateTracking(truth, found, out, False, True)["mota"][0, poseval.Joint().count] == 100
    assert sorted(path.name for path in out.iterdir()) == [f"00000{n}_test_MOT_metrics.json" for n in (0, 1)]
    found[0]["annorect"] = []
    with pytest.warns(gpueval.GpuevalWarning, match="nobody predicted") as caught:
        poseval.evaluateTracking(truth, found)
    assert caught[0].filename == __file__
    del found[1]["annorect"][0]["track_id"]
    for arguments, message in [
        ((truth, found), "track_id"),
        ((truth, found[1:]), "equally"),
        ((found, truth), "seq_id"),
    ]:
        with pytest.raises(gpueval.GpuevalError, match=message):
            poseval.evaluateTracking(*arguments)


def test_mat2json_writes_what_the_files_were_made_from_or_nothing(tmp_path):
    document = data.documents(data.walkers([2]), "truth", 17)[0]
    with pytest.raises(gpueval.GpuevalError, match=r"no \.mat file"):
        poseval.mat2json(tmp_path)
    data.write_matlab(tmp_path / "a.b.mat", document)
    (tmp_path / "damaged.mat").write_bytes(b"MATLAB")
    with pytest.raises(gpueval.GpuevalError, match=r"damaged\.mat"):
        poseval.mat2json(tmp_path)
    assert not list(tmp_path.glob("*.json"))
    (tmp_path / "damaged.mat").unlink()
    poseval.mat2json(tmp_path)
    written = json.loads((tmp_path / "a.b.json").read_text())
    assert written == document and type(written["annolist"][0]["annorect"][1]["track_id"][0]) is int
