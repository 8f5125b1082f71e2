"""Mistakes that would give a plausible wrong number, or lose a file."""

import pytest

from gpueval import GpuevalError
from gpueval.structures.joints import ORDERS
from tests.tasks.pose import data
from tests.tasks.pose.conftest import same, warned

BACKWARDS = list(ORDERS["posetrack18"])[::-1]


class Backwards(data.Replay):
    def answer(self, poses):
        return {key: value[:, ::-1] for key, value in super().answer(poses).items()}


def test_saved_files_keep_their_own_joint_order(files, tmp_path):
    result = files.evaluate(Backwards(files.sequences), joints=BACKWARDS, save=tmp_path)
    assert result.metrics["mAP"] == files.score().metrics["mAP"]
    assert same(files.score(tmp_path, joints=BACKWARDS), result)
    assert warned(files.score(joints=BACKWARDS), "overrides the other order")
    assert not warned(files.score(joints="posetrack18"), "overrides")


def test_only_our_own_files_are_replaced(files, tmp_path):
    model, theirs = data.Replay(files.sequences), files.write()
    with pytest.raises(GpuevalError, match="which gpueval did not write"):
        files.evaluate(model, save=theirs)
    assert not model.seen and same(files.score(theirs, save=theirs), files.score(theirs))
    files.evaluate(model, save=tmp_path, joint_threshold=0.5)
    assert warned(files.evaluate(model, save=tmp_path), "now end in .old")
    assert {path.suffix for path in (tmp_path / "tracking").iterdir()} == {".old"}


def test_names_and_ids_that_disagree_are_named(files):
    assert not warned(files.score(), "point to different frames")
    first, second = files.documents[0]["images"][:2]
    first["file_name"], second["file_name"] = second["file_name"], first["file_name"]
    assert warned(files.score(), "point to different frames")


def test_boxes_with_sizes_and_an_unreachable_link_threshold_are_refused(files):
    class Sized(data.Replay):
        def answer(self, poses):
            return super().answer(poses) | {"boxes": [[50, 50, 20, 20]] * len(poses)}

    with pytest.raises(GpuevalError, match="not xywh"):
        files.evaluate(Sized(files.sequences))
    with pytest.raises(GpuevalError, match="below 1"):
        files.evaluate(data.Replay(files.sequences), link_threshold=50)


def test_a_joint_that_sinks_mota_is_named(files):
    assert not warned(files.score(), "alone scores")
    truth = data.documents(files.sequences, "truth")
    for row in [row for document in truth for row in document["annotations"]][1:]:
        row["keypoints"][:3] = 0, 0, 0
    data.write_folder(files.annotations, truth)
    assert warned(files.score(), "nose alone scores")
