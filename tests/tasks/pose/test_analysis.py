import json
import shutil

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.structures.joints import JOINTS
from tests.tasks.pose import data
from tests.tasks.pose.data import figure, frame

MIRRORED = [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13, 14]


def planted(change, lengths=(6, 6), only=None):
    """Two people, predicted exactly until `change(poses, time)` has its way, in one sequence or in all."""

    def moment(sequence, time):
        poses = [figure(0, 40, 50, 0.9), figure(1, 110, 60, 0.8)]
        return frame(
            [figure(0, 40, 50), figure(1, 110, 60)], change(poses, time) if only in (None, sequence) else poses
        )

    return [[moment(sequence, time) for time in range(count)] for sequence, count in enumerate(lengths)]


def with_points(change):
    return lambda poses, _: [pose | {"points": [q for p in pose["points"] if (q := change(*p))]} for pose in poses]


def column(diagnosis, table, name):
    return {next(iter(row.values())): row[name] for row in diagnosis.tables[table] if row[name]}


FAULTS = {  # the change, and how many joints it spoils in the 12 frames
    "swapped": (with_points(lambda j, x, y, s: (MIRRORED[j], x, y, s)), 12 * 24),
    "misplaced": (with_points(lambda j, x, y, s: (j, x, y + 9 * (j == 11), s)), 24),
    "duplicate": (lambda poses, _: [*poses, figure(7, 41, 50, 1.0)], 15 * 12),
    "stray": (lambda poses, _: [*poses, figure(7, 300, 50, 1.0)], 15 * 12),
    "joint missed": (with_points(lambda j, x, y, s: (j, x, y, s) if j > 1 or (j and x > 50) else None), 24 + 12),
    "person missed": (lambda poses, _: poses[:1], 15 * 12),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_named_counted_and_has_its_gain(make, kind):
    change, spoiled = FAULTS[kind]
    result = make(planted(change)).score()
    diagnosis = result.diagnose()
    assert f"'{kind}'" in diagnosis.findings[0] and column(diagnosis, "errors", "joints") == {kind: spoiled}
    assert column(diagnosis, "errors", "mAP regained") == {kind: pytest.approx(1 - result.metrics["mAP"])}


def test_joints_that_are_not_labelled_are_told_from_misplaced_ones(make):
    sequences = planted(lambda poses, _: poses)
    for own in sequences[0]:
        del own["truth"][0]["points"][3]
    diagnosis = make(sequences).score().diagnose()
    assert column(diagnosis, "errors by joint", "unlabelled") == {"left_hip": 6} and "left_hip" in diagnosis.findings[0]


def test_a_sequence_is_not_called_bad_for_joints_that_it_never_has(make):
    sequences = planted(FAULTS["misplaced"][0], only=1)
    for own in sequences[0]:
        for person in own["truth"] + own["poses"]:
            del person["points"][:6]
    result = make(sequences).score()
    assert result.to_pandas("sequence")["mAP"].tolist() == pytest.approx([9 / 15, 14 / 15])
    assert "labelled joints are 000001_test (0.933), 000000_test (1.000)" in repr(result.diagnose())


def test_a_shifted_joint_is_named_with_its_direction(make):
    shifted = with_points(lambda j, x, y, s: (j, x - 3 * (j == 6), y + 9 * (j == 11), s))
    diagnosis = make(planted(shifted)).score().diagnose()
    assert "left_wrist down by 0.75, right_wrist left by 0.25." in diagnosis.findings[1]
    assert column(diagnosis, "errors by joint", "misplaced") == {"left_wrist": 24}
    assert column(diagnosis, "tracking by joint", "misses") == {"left_wrist": 20}
    assert column(diagnosis, "tracking by joint", "false positives") == {"left_wrist": 20}


def test_switched_ids_are_found_in_their_sequence_and_frame(make):
    def switch(poses, time):
        return [pose | {"track": pose["track"] + 5 * (time >= 3) + 10 * (time == 5)} for pose in poses]

    diagnosis = make(planted(switch, only=1)).score().diagnose()
    assert "MOTA loses most to switches" in diagnosis.findings[0]
    assert "by MOTA are 000001_test (0.800), 000000_test (1.000)" in repr(diagnosis)
    assert column(diagnosis, "tracking by joint", "switches") == dict.fromkeys(JOINTS, 2)
    assert [list(row.values()) for row in diagnosis.tables["switches"]] == [  # MOTA leaves out the last frame
        ["000001_test", "000003.jpg", str(person), str(person), str(person + 5), 15] for person in (0, 1)
    ]


def test_the_suggested_threshold_removes_weak_false_poses(make):
    files = make(planted(lambda poses, _: [*poses, figure(7, 300, 50, 0.3)]))
    assert "try joint_threshold=0.8." in repr(files.score().diagnose())
    better = files.score(joint_threshold=0.8)
    assert better.metrics["MOTA"] == 1 and "try joint_threshold" not in repr(better.diagnose())


def test_the_worst_frame_is_drawn_on_its_image_with_its_faulty_limbs(make, tmp_path):
    lower = with_points(lambda j, x, y, s: (j, x, y + 9 * (j == 11 and x < 100), s))
    files = make(planted(lambda poses, time: lower(poses, time) if time == 4 else poses, only=1), images=True)
    files.score(save=tmp_path)
    sections = {section["title"]: section for section in json.loads((tmp_path / "report.json").read_text())["sections"]}
    (picture,) = sections["The worst frames"]["pictures"]
    assert picture["image"] == str(files.root / data.image_name(1, 4)) and "1 false, 1 missed" in picture["caption"]
    strokes = {outline["kind"]: outline["strokes"] for outline in picture["outlines"]}
    assert strokes["wrong"][1:] == [[[55, 38], [58, 59]]] and strokes["missed"][1:] == [[[55, 38], [58, 50]]]
    assert sections["Worst sequences"]["findings"][0].startswith(
        "The worst sequences by AP of labelled joints are 000001_test"
    )
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("year", [17, 21])
def test_a_replicate_equals_rescoring_the_resampled_sequences_even_with_tied_scores(make, device, year):
    sequences = data.crowd(11, 4, odd_points=year == 17)
    sequences[3] = [
        frame(
            [figure(0, 50, 50) | {"points": [(2, 9, 9, 1)]}],
            [figure(0, 15, 9) | {"points": [(2, 9, 9, 1), (3, 5, 5, 1)]}],
        )
    ] * 2
    copies = [[1, 1, 1, 1], [3, 0, 1, 0], [0, 2, 2, 0], [1, 0, 0, 3], [0, 0, 0, 4]]
    analysis = make(sequences, year).score()._analysis(torch.device(device))
    drawn = ([own for own, times in zip(sequences, row, strict=True) for _ in range(times)] for row in copies)
    expected = [make(own, year).score().metrics["mAP"] for own in drawn]
    got = analysis.resample(torch.tensor(copies, device=device)).tolist()
    assert got == pytest.approx(expected, abs=1e-12) and len(set(expected)) == 5


@pytest.mark.parametrize("options", [{}, {"convention": "corrected", "joint_threshold": 0.3}])
def test_each_sequence_has_the_metrics_that_it_gets_alone(make, options):
    files = make(data.crowd(6, 3), 21)
    result = files.score(**options)
    table = result.to_pandas("sequence")
    for name, row in table.iterrows():
        alone = files.score(sequences=[name], **options)
        for metric in ("mAP", "MOTA", "HOTA"):
            assert row[metric] == pytest.approx(alone.metrics[metric], abs=1e-12, nan_ok=True)
        assert row["frames"] == alone.frames
    assert len(table) == 3 and result.to_pandas().loc["neck", "HOTA"] == result.metrics["HOTA/neck"]
    for row in result.diagnose().tables["tracking by joint"]:
        errors = row["misses"] + row["false positives"] + row["switches"]
        assert 1 - errors / row["labelled"] == result.metrics[f"MOTA/{row['joint']}"]


def test_comparing(make):
    files = make(data.walkers([3] * 6))
    good = files.score(name="good")
    assert list(gpueval.compare(good, good, replicates=50).tables["ranking"][1].values())[2:] == [0, 0, 0]
    worse = files.score(files.rows()[::2], name="worse", joint_threshold=0.1)
    comparison = gpueval.compare(worse, good, replicates=50)
    assert comparison.findings[0].startswith("good is better than worse") and "6 sequences" in comparison.findings[-1]
    assert list(comparison.tables) == ["ranking", "regressions", "objects", "joint", "sequence"]
    assert gpueval.compare(*[files.score(limit=6)] * 2, replicates=1).findings[-1].endswith("2 sequences.")
    files.sequences[1][0]["truth"][0] = figure(0, 31, 50)
    with pytest.raises(GpuevalError, match="different ground truth"):
        gpueval.compare(good, make(files.sequences).score())


def test_a_loaded_result_explains_itself_alike_without_the_data_set(make, tmp_path):
    files = make(data.crowd(6, 3), 21)
    result, other = files.score(save=tmp_path), files.score(files.rows()[::2])
    shutil.rmtree(files.root)
    loaded = gpueval.load_result(tmp_path)
    assert repr(loaded.diagnose()) == repr(result.diagnose())
    assert repr(loaded._analysis().plots()) == repr(result._analysis().plots())
    assert repr(gpueval.compare(loaded, other, replicates=20)) == repr(gpueval.compare(result, other, replicates=20))


def test_each_joint_has_its_own_curve(make):
    files = make(planted(with_points(lambda j, x, y, s: (j, x, y, s) if j or x > 50 else None)))
    axes = files.score().plot()["PR curves"].axes
    assert [own.get_title() for own in axes[:2]] == ["right_ankle [0.500]", "right_knee [1.000]"] and len(axes) == 15
    assert np.max(axes[0].lines[0].get_xdata()) == 0.5


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_results_can_be_saved_and_compared(make, tmp_path):
    person, far = figure(0, 50, 50), figure(0, 500, 50)
    unlabelled = [frame([], [person], labelled=False)]
    for sequences in ([[frame([person], [])]], [[frame([person], [far])] * 2, unlabelled], data.crowd(0, 1)):
        files = make(sequences, 21)
        for row in files.rows() if len(sequences) == 1 else ():
            del row["track_id"]
        result = files.score(save=tmp_path)
        assert gpueval.compare(result, tmp_path, replicates=5).tables["ranking"][1]["95 % high"] == 0
