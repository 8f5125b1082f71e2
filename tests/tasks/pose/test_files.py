import gc
import json
import shutil

import numpy as np
import pytest

import gpueval
from gpueval.compat import poseval
from tests.tasks.pose import data
from tests.tasks.pose.conftest import same, warned
from tests.tasks.pose.data import figure, frame


def merged(files):
    images = [image for document in files.documents for image in document["images"]]
    return files.documents[0] | {"images": images[::-1], "annotations": files.rows()}


def as_file(files, content):
    path = files.folder / "all.json"
    path.write_text(json.dumps(content))
    return path


def renumber(files, names, new_id=lambda time: time):
    for document in files.documents:
        for image in document["images"]:
            image |= {"id": new_id(image["id"] % 10**4), "file_name": image["file_name"] if names else ""}
        for row in document["annotations"]:
            row["image_id"] = new_id(row["image_id"] % 10**4)


def scores_in_the_flag_slot(files):
    for row in files.rows():
        row["keypoints"][2::3] = row.pop("scores")


def other_joint_order(files):
    for document in files.documents:
        document["categories"][0]["keypoints"].reverse()
    for row in files.rows():
        row["keypoints"] = np.reshape(row["keypoints"], (17, 3))[::-1].ravel().tolist()
        row["scores"].reverse()


def coco_joints(files, named=True):
    """The figure's neck and head top are just where the mapping puts them."""
    for document in files.documents:
        document["categories"][0]["keypoints"][1:3] = ["left_eye", "right_eye"]
        document["categories"] *= named
    for row in files.rows():
        x, y = row["keypoints"][:2]
        row["keypoints"][3:9] = [x + 2, y - 2, 1, x - 2, y - 2, 1]


def windows_names_in_another_order(files):
    renumber(files, names=True)
    for document in files.documents:
        document["images"] = [
            i | {"file_name": "D:\\" + i["file_name"].replace("/", "\\")} for i in document["images"][::-1]
        ]


def windows_text(files):
    path = files.folder / "all.json"
    path.write_text(json.dumps(merged(files), indent=1), encoding="utf-8-sig", newline="\r\n")
    return path


def by_frame(files):
    model = data.Replay(files.sequences, with_ids=True)
    return {
        data.image_name(s, t): model.answer(own["poses"])
        for s, q in enumerate(files.sequences)
        for t, own in enumerate(q)
    }


FORMS = {
    "one merged file": (lambda f: as_file(f, merged(f)), None),
    "a merged file in a folder": (lambda f: as_file(f, merged(f)).parent, None),
    "a flat list": (lambda f: as_file(f, f.rows()), None),
    "ids as text and floats": (
        lambda f: [r | {"image_id": str(r["image_id"]), "track_id": r["track_id"] * 1.0} for r in f.rows()],
        None,
    ),
    "a document in memory": (merged, None),
    "arrays in a flat list": (lambda f: [r | {"keypoints": np.array(r["keypoints"])} for r in f.rows()], None),
    "a BOM and CRLF": (windows_text, None),
    "renumbered ids": (lambda f: renumber(f, names=True), None),
    "Windows names": (windows_names_in_another_order, None),
    "renumbered ids and no names": (lambda f: renumber(f, names=False), "by position"),
    "scores in the flag slot": (scores_in_the_flag_slot, "third value"),
    "another joint order": (other_joint_order, None),
    "COCO's joints": (coco_joints, "shoulders and the nose"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_scores_as_the_official_files(files, form):
    expected, (change, note) = files.score(), FORMS[form]
    result = files.score(change(files))
    assert 0 < expected.metrics["MOTA"] < 1 and result.metrics == pytest.approx(expected.metrics, abs=1e-12)
    notes = [text for text in result.warnings if text not in expected.warnings]
    assert notes == [] if note is None else note in notes[0]


def test_one_dict_for_each_frame(files):
    outputs = by_frame(files)
    for form in (outputs, list(outputs.values())):
        assert same(files.score(form, joints="posetrack18"), files.score())
    assert warned(files.score(outputs), "suggests joints='posetrack18'")
    with pytest.raises(gpueval.GpuevalError, match="cover 11 frames, but the split has 12"):
        files.score(list(outputs.values())[1:])


def test_coco_joints_without_their_names_are_noticed(files):
    expected = files.score()
    coco_joints(files, named=False)
    assert warned(files.score(), "suggests joints='coco'")
    assert files.score(joints="coco").metrics == pytest.approx(expected.metrics, abs=1e-12)


def test_only_the_labelled_frames_or_more_than_the_ground_truth_has(make):
    sequences = data.walkers([6])
    for own in sequences[0][::2]:
        own |= {"truth": [], "labelled": False}
    files = make(sequences)
    expected, document = files.score(), files.documents[0]
    rows = [row for row in files.rows() if row["image_id"] % 2]
    files.documents = [document | {"images": document["images"][1::2], "annotations": rows}]
    assert files.score().warnings == expected.warnings and same(files.score(), expected) and expected.frames == 3
    files.documents = [document | {"images": document["images"][3::2], "annotations": rows[2:]}]
    assert warned(files.score(), "count as empty: images/val/000000_test/000001.jpg")
    files.documents = [document | {"images": [*document["images"], {"id": 7, "file_name": "more.jpg"}]}]
    assert same(files.score(), expected) and warned(files.score(), "lacks: more.jpg")


def test_matlab_files(make):
    files = make(data.crowd(5, odd_points=True), 17)
    expected, results = files.score(), files.write()
    for path in [*files.annotations.iterdir(), *results.iterdir()]:
        data.write_matlab(path.with_suffix(".mat"), json.loads(path.read_text()))
        path.unlink()
    assert same(files.score(results), expected)
    (results / "000001_test.mat").write_bytes(b"MATLAB 5.0")
    with pytest.raises(gpueval.GpuevalError, match=r"000001_test\.mat is not a readable"):
        files.score(results)


def test_predictions_without_ids_get_ap_and_the_reason(files):
    expected = files.score()
    for row in files.rows():
        del row["track_id"]
    result = files.score()
    assert result.metrics["mAP"] == expected.metrics["mAP"] and "MOTA" not in result.metrics
    assert warned(result, "no MOTA, because 24 predicted people have no track_id") and "AP" in repr(result)


def shifted_names(files):
    renumber(files, names=True)
    for image in files.documents[1]["images"]:
        image["file_name"] = data.image_name(1, image["id"] + 1)


def fewer_unknown_frames(files):
    renumber(files, names=False)
    files.documents[0]["images"].append({"id": 99})


FAULTS = {
    "1 of the 3 sequences: 000002_test": lambda f: f.documents.pop() and None,
    "nothing for 1 of the 3 sequences: 000000_test": lambda f: f.rows()[10:],
    r"000001_test\.json, frame .*000000\.jpg: track_id 0 occurs twice": lambda f: f.rows()[11].update(track_id=0),
    r"No frame of .*id 5.* matches": lambda f: [row | {"image_id": 5, "track_id": None} for row in f.rows()],
    r"No frame of .*000000_test\.json.*6 and 5": fewer_unknown_frames,
    r"matches images/val/000001_test/000003\.jpg.*shifted": shifted_names,
    "another sequence, 000001_test": lambda f: f.documents.__setitem__(0, data.as_2018(f.sequences[0], 1, "poses")),
    "`images` lacks: id 3": lambda f: f.rows()[0].update(image_id=3),
    "lists the image id 10000000000 twice": lambda f: f.documents[0]["images"][1].update(id=10**10),
    "51 keypoints values and 17 scores, not 34 and 17": lambda f: f.rows()[0].update(keypoints=[1] * 34),
    r"000000_test\.json, frame .*holds NaN": lambda f: f.rows()[0].update(scores=[float("nan")] * 17),
    "a joint holds NaN": lambda f: [f.rows()[0] | {"scores": [float("nan")] * 17}],
    r"\$\.annotations\[0\]\.track_id": lambda f: f.rows()[0].update(track_id="a"),
    "categories: The joint names lack right_ankle": lambda f: f.documents[0]["categories"][0]["keypoints"].remove(
        "right_ankle"
    ),
    "neither `annolist` nor `annotations`": lambda f: as_file(f, {"a.jpg": []}),
    r"Cannot read .*nothing": lambda f: f.folder / "nothing",
    "Cannot score a int": lambda f: 3,
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_predictions_are_named(make, message):
    files = make(data.walkers((5, 5, 4) if "another" in message else (5, 3, 4)))
    predictions = FAULTS[message](files)
    with pytest.raises(gpueval.GpuevalError, match=message):
        files.score(predictions)
    assert gc.isenabled()  # it pauses while a file is read


def test_bad_ground_truth_is_named(make, files):
    with pytest.raises(gpueval.GpuevalError, match=r"000000\.jpg: an ignore region has fewer than 3"):
        make([[frame([figure(0, 50, 50)], [], [[(0, 0), (1, 1)]])]]).score()
    for head, regions in (([0, 0, "inf", 9], []), ([0, 0, 9, 9], [[(0, 0), (9, "nan"), (9, 9)]])):
        with pytest.raises(gpueval.GpuevalError, match="infinity in an ignore region or a head box"):
            make([[frame([figure(0, 50, 50) | {"head": head}], [], regions)]], 17).score()
    with pytest.raises(gpueval.GpuevalError, match="no labelled frame"):
        make([[frame([], [])]]).score()
    with pytest.raises(gpueval.GpuevalError, match="one file for each sequence"):
        files.score(root=data.write_folder(files.folder / "merged", [merged(files)]))


def test_root_may_be_at_any_level(files, monkeypatch):
    expected = files.score()
    (files.root / "detections.json").write_text("[]")
    for root in (files.root, files.annotations, *files.annotations.parents[:2]):
        assert same(files.score(root=root), expected)
    with pytest.raises(gpueval.GpuevalError, match=r"Cannot find .*PoseTrack18 train"):
        files.score(split="train")
    with pytest.raises(gpueval.GpuevalError, match="folder of the split val"):
        files.score(root=files.annotations, split="train")
    shutil.copytree(files.root, files.folder / "data" / "posetrack18")
    monkeypatch.setenv("GPUEVAL_DATA", str(files.folder / "data"))
    assert same(files.score(root=None), expected)


def test_a_subset_is_scored_and_marked(make, files):
    first = make(files.sequences[:1]).score()
    for subset in (files.score(sequences=["000000_test"]), files.score(limit=5), files.score(files.rows(), limit=5)):
        assert same(subset, first) and not subset.comparable and (subset.frames, subset.details["sequences"]) == (5, 1)
    assert same(files.score(limit=7), make([files.sequences[0], files.sequences[1][:2]]).score())
    assert "12 frames" in repr(files.score()) and "3 sequences" in repr(files.score())
    whole = make(data.walkers([2] * 50), 17)
    assert whole.score().comparable and not whole.score(convention="corrected").comparable


def test_the_stand_in_for_poseval_prints_its_tables_and_saves_its_files(make, tmp_path, capsys):
    a, b = figure(0, 50, 50), figure(1, 150, 50)
    files = make([[frame([a, b], [a])] * 3, [frame([a], [a])] * 3])
    flags = ["--groundTruth", files.annotations, "--predictions", files.write(), "--outputDir", tmp_path / "out"]
    assert poseval.main([*map(str, flags), "--evalPoseEstimation", "--evalPoseTracking", "-s"]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        "Average Precision (AP) metric:",
        r"& Head & Shou & Elb  & Wri  & Hip  & Knee & Ankl & Total\\",
        r"& 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 \\",
        "Multiple Object Tracking (MOT) metrics:",
        r"& MOTA & MOTA & MOTA & MOTA & MOTA & MOTA & MOTA & MOTA & MOTP & Prec & Rec  \\",
        r"& Head & Shou & Elb  & Wri  & Hip  & Knee & Ankl & Total& Total& Total& Total\\",
        r"& 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 & 66.7 &100.0 &100.0 & 66.7 \\",
    ]
    saved = {path.name: json.loads(path.read_text()) for path in (tmp_path / "out").iterdir()}
    assert saved["000000_test_MOT_metrics.json"]["mota"] == [50] * 16 and len(saved) == 6
    assert saved["total_AP_metrics.json"]["pre"] == [100] * 16
    assert poseval.main([*map(str, flags), "-p", str(tmp_path), "-e"]) == 2 and "000001_test" in capsys.readouterr().err
