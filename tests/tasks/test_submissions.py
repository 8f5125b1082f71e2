"""Test splits have no labels. They give the files of a labelled run, and no metric."""

import json
import math
import shutil

import pytest

import gpueval
from tests.scenes import make_scene


def unlabel_voc(root):
    for path in sorted((root / "Annotations").iterdir())[1:]:  # the real archive keeps a few
        path.unlink()
    return root, "test"


def unlabel_coco(file):
    content = json.loads(file.read_text())
    (file.parent / "image_info_test-dev2017.json").write_text(
        json.dumps({k: content[k] for k in ("images", "categories")})
    )
    (file.parents[1] / "val2017").rename(file.parents[1] / "test2017")
    return file.parents[1], "test-dev2017"


def unlabel_posetrack(root):
    folder = shutil.move(root / "posetrack_data/annotations/val", root / "posetrack_data/annotations/test")
    for path in folder.iterdir():
        content = json.loads(path.read_text())
        content.pop("annotations", None)
        for entry in content.get("annolist", ()):
            entry["annorect"] = []
        path.write_text(json.dumps(content))
    return root, "test"


def submitted(folder):
    files = (
        path for path in sorted(folder.iterdir()) if path.stem not in ("result", "report", "evidence") and path.suffix
    )
    return [path.read_bytes() for path in files]


@pytest.mark.parametrize(
    ("name", "unlabel"),
    [("voc12", unlabel_voc)]
    + [(name, unlabel_coco) for name in ("coco", "coco-segm", "coco-keypoints")]
    + [(f"posetrack{year}", unlabel_posetrack) for year in (17, 18, 21)],
)
def test_an_unlabelled_split_writes_its_submission(tmp_path, name, unlabel):
    scene = make_scene(name, tmp_path / "data")
    scene.evaluate(save=tmp_path / "labelled")
    scene.root, split = unlabel(scene.root)
    result = scene.evaluate(split=split, save=tmp_path / "test")
    assert submitted(tmp_path / "test") == submitted(tmp_path / "labelled") != []
    assert all(map(math.isnan, result.metrics.values())) and not result.comparable
    assert [text for text in result.warnings if "no labels" in text or "comparable" in text] == result.warnings[-1:]
    assert f"The files to submit are in {tmp_path / 'test'}" in repr(result)
    assert "save=" not in repr(result)
    assert gpueval.load_result(tmp_path / "test").split == split
    assert "save= writes the files to submit" in repr(scene.score(tmp_path / "test", split=split))
    assert ".old" not in repr(scene.score(tmp_path / "test", split=split, save=tmp_path / "again"))
    assert submitted(tmp_path / "again") == submitted(tmp_path / "test")


def test_a_test_split_with_a_label_missing_is_still_an_error(tmp_path):
    scene = make_scene("voc12", tmp_path)
    (tmp_path / "Annotations" / "000002.xml").unlink()
    with pytest.raises(gpueval.GpuevalError, match=r"000002\.xml"):
        scene.evaluate(split="test")
