import pickle

import numpy as np
import pytest
import torch

from gpueval import GpuevalError
from gpueval.cli import main
from gpueval.datasets.kitti.pickles import read_pickle
from tests.tasks.detection3d import data


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def saved(tmp_path):
    def save(content, protocol=4):
        (tmp_path / "result.pkl").write_bytes(pickle.dumps(content, protocol))
        return tmp_path / "result.pkl"

    return save


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_come_back_as_they_were(saved, protocol):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    frame = {"c": grid, "f": grid.T, "view": grid[:, 1], "big": grid.astype(">f8"), "none": np.zeros((0, 4))}
    frame |= {"name": np.array(["Car", "Pedestrian"]), "tensor": torch.from_numpy(grid)[:, 1:]}
    others = {"frame_id": np.str_("000001"), "metadata": {"image_idx": np.int64(1), "shape": np.int32([3, 4])}}
    (found,) = read_pickle(saved([frame | others | {"objects": np.array(["Car"], object)}], protocol))
    for key, value in frame.items():
        np.testing.assert_array_equal(found[key], value)
    assert found["frame_id"] == "000001" and found["metadata"]["image_idx"] == 1 and found["objects"] == ["Car"]
    assert found["metadata"]["shape"].tolist() == [3, 4]


def test_results_pair_by_frame_id_whichever_numpy_wrote_them(street, saved):
    annos = [own | {"frame_id": np.str_(f"{n:06}")} for n, own in enumerate(data.annos(street.scene)[1])]
    path = saved(annos[::-1], protocol=2)
    assert street.score(path).metrics == street.expected
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert street.score(str(path)).metrics == street.expected
    assert main(["score", "kitti", "--results", str(path), "--root", str(street.root)]) == 0
    with pytest.raises(GpuevalError, match=r"Pass .*result\.pkl itself"):
        street.score(path.parent)


def test_what_a_pickle_names_is_never_called(street, saved, tmp_path):
    marker = tmp_path / "made"
    opening = Call(open, (str(marker), "w"))
    torch.save(opening, tmp_path / "inner.pt", _use_new_zipfile_serialization=False)
    inside_a_tensor = Call(torch.storage._load_from_bytes, ((tmp_path / "inner.pt").read_bytes(),))
    with pytest.raises(GpuevalError, match=r"io\.open, and loading that could run code"):
        street.score(saved([{"name": opening}]))
    with pytest.raises(GpuevalError, match="not a pickle of results"):
        street.score(saved([{"scores": inside_a_tensor}]))
    assert not marker.exists()


def test_other_and_damaged_files_are_named(street, saved):
    for content, message in (({"data_list": []}, "holds a dict"), ([{"point_cloud": {}}], "holds no results")):
        with pytest.raises(GpuevalError, match=message):
            street.score(saved(content))
    whole = (path := saved(data.annos(street.scene)[1])).read_bytes()
    for size in (0, 1, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(GpuevalError, match=r"result\.pkl is not a pickle of results, or is cut short"):
            street.score(path)
