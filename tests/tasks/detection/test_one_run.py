"""Several benchmarks from one run of a model."""

import json

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpueval
from gpueval.cli.commands import main
from gpueval.engine.journal import Journal

KINDS = {"coco": "bbox", "coco-segm": "segm", "coco-keypoints": "keypoints"}


class Model:
    """Near each image's object, by amounts that its pixels decide. Some images get nothing."""

    def __init__(self, fails_after=None):
        self.seen, self.fails_after = 0, fails_after

    def __call__(self, images):
        if self.seen == self.fails_after:
            raise KeyboardInterrupt
        self.seen += len(images)
        return list(map(self.one, images))

    def one(self, image):
        random = torch.Generator().manual_seed(seed := int(image.sum()))
        count = 9 * bool(seed % 5)
        boxes = torch.tensor([9, 9, 209, 159]) + torch.rand(count, 4, generator=random) * 40
        masks = torch.zeros(count, *image.shape[1:], dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
            mask[top:bottom, left:right] = torch.rand(bottom - top, right - left, generator=random) > 0.02
        return {
            "boxes": boxes,
            "masks": masks,
            "keypoints": 50 + torch.randn(count, 17, 3, generator=random) * 9,
            "scores": torch.rand(count, generator=random),
            "labels": torch.arange(count) % 3 + 1,
        }


@pytest.mark.parametrize("names", [["coco", "coco-segm"], ("coco-keypoints", "coco"), list(KINDS), ["coco-segm"]])
def test_each_result_is_that_of_its_own_run(photographs, tmp_path, device, names):
    results = photographs.evaluate(model := Model(), names, save=tmp_path / "all", batch_size=4, device=device)
    assert model.seen == len(photographs.paths) and [own.benchmark for own in results] == list(names)
    for name, result in zip(names, results, strict=True):
        path = tmp_path / "all" / name / f"{KINDS[name]}_results.json"
        assert json.loads(path.read_text()) == photographs.detections(Model(), name)
        truth = COCO(photographs.folder / "truth.json")
        reference = COCOeval(truth, truth.loadRes(str(path)), KINDS[name])
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert 0 < result.metrics["AP"] == pytest.approx(reference.stats[0], abs=1e-12)
        assert gpueval.load_result(path.parent).metrics["AP"] == result.metrics["AP"]


def test_an_option_goes_to_the_benchmarks_that_have_it(photographs):
    boxes, poses = photographs.evaluate(Model(), ["coco", "coco-keypoints"], sigmas=[0.5] * 17)
    assert "sigmas" not in boxes.details["options"] and poses.details["sigmas"] == [0.5] * 17


@pytest.mark.parametrize("names", [["coco", "coco-segm"], ["coco", "coco-keypoints"]])
def test_a_killed_run_resumes(photographs, tmp_path, monkeypatch, names):
    monkeypatch.setattr(Journal, "is_due", lambda _: True)
    settings = {"save": tmp_path / "run", "batch_size": 1}
    with pytest.raises(KeyboardInterrupt):
        photographs.evaluate(Model(fails_after=4), names, **settings)
    with pytest.raises(gpueval.GpuevalError, match="Cannot resume"):
        photographs.evaluate(Model(), "coco", **settings | {"save": tmp_path / "run/coco"}, resume=True)
    results = photographs.evaluate(model := Model(), names, resume=True, **settings)
    assert model.seen == 3  # the two that were left, and one that shows the model to be the same
    assert [own.metrics["AP"] for own in results] == [photographs.evaluate(Model(), n).metrics["AP"] for n in names]


def test_the_command_takes_a_list(photographs, tmp_path, capsys):
    places = [f"--root={photographs.folder / 'truth.json'}", f"--images={photographs.folder / 'images'}"]
    files = [f"--json={tmp_path / 'out.json'}", f"--save={tmp_path / 'run'}"]
    assert main(["run", "coco,coco-segm", f"--model={__name__}:Model", "--device=cpu", *places, *files]) == 0
    assert [own["benchmark"] for own in json.loads((tmp_path / "out.json").read_text())] == ["coco", "coco-segm"]
    assert str(tmp_path / "run/coco-segm/report.html") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["coco", "coco"], {}, "one benchmark for each"),
        (["coco", "kitti"], {}, "one at a time"),
        (["kitti", "coco"], {}, "one at a time"),
        (["coco", "coco-keypoints"], {"person_boxes": "ground-truth"}, "one at a time"),
        (["coco", "coco-segm"], {"sigmas": [1]}, "Unknown option 'sigmas'"),
        ([], {}, "empty"),
    ],
)
def test_what_cannot_share_a_run(photographs, names, options, message):
    with pytest.raises(gpueval.GpuevalError, match=message):
        photographs.evaluate(Model(fails_after=0), names, **options)


def test_annotations_of_other_images_are_refused(photographs, tmp_path):
    content = json.loads((photographs.folder / "truth.json").read_text())
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(content))
    content["images"][0]["file_name"] = "2.jpg"
    (tmp_path / "annotations/person_keypoints_val2017.json").write_text(json.dumps(content))
    with pytest.raises(gpueval.GpuevalError, match="other images"):
        gpueval.evaluate(Model(), ["coco", "coco-keypoints"], root=tmp_path, images=photographs.folder / "images")


def test_a_model_that_lacks_an_output_is_named(photographs):
    def boxes_only(images):
        return [{key: own[key] for key in ("boxes", "scores", "labels")} for own in Model()(images)]

    with pytest.raises(gpueval.GpuevalError, match="no masks"):
        photographs.evaluate(boxes_only, ["coco", "coco-segm"])
