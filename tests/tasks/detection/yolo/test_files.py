import json
import shutil

import pytest
import torch

import gpueval
from benchmarks.cases import scoring
from gpueval import GpuevalError
from gpueval.cli import main
from gpueval.datasets.coco.split import OFFICIAL_IDS
from gpueval.datasets.images import read_image_shape, read_rgb
from tests.fuzzing import fuzz
from tests.tasks.detection.yolo import data
from tests.tasks.detection.yolo.data import write, write_image

LINE, HIT = "0 0.5 0.5 0.5 0.5", "0 0.5 0.5 0.5 0.5 0.1"
TRIANGLE = "0 0.25 0.25 0.75 0.25 0.5 0.75"  # in the same box


def lay_out(folder, labels, text="val: images\nnames: [cat, dog]"):
    """`labels` holds each image's label file, or None, by its path below images/. The images are 64 x 32."""
    for name, lines in labels.items():
        write_image(folder / "images" / name)
        if lines is not None:
            write((folder / "labels" / name).with_suffix(".txt"), lines)
    return write(folder / "data.yaml", text)


def opened(root, **options):
    return scoring("yolo", root, [], torch.device("cpu"), **options)[0]


def score(root, files, **options):
    shutil.rmtree(folder := root.parent / "results", ignore_errors=True)
    for name, text in files.items():
        write(folder / name, text)
    return gpueval.score(folder, "yolo", root=root, **options)


def record(image_id, category_id=0, **more):
    return {"image_id": image_id, "category_id": category_id, "bbox": [16, 8, 32, 16], "score": 0.1, **more}


def said(result):
    return " ".join(result.warnings)


def test_the_images_define_the_set_and_nothing_is_written(tmp_path):
    root = lay_out(tmp_path, {"b.JPG": LINE, "a/1.png": None, "B.x.webp": "", "a.bmp": LINE, "a-1.tif": LINE})
    for name in ("images/notes.md", "images/._b.jpg", "images/.ipynb_checkpoints/b.jpg", "labels/classes.txt"):
        write(tmp_path / name, "cat")
    (tmp_path / "images" / "a" / "again").symlink_to(tmp_path / "images")
    before, split = sorted(tmp_path.rglob("*")), opened(root)
    assert split.ids == ["B.x", "a-1", "a", "a_1", "b"] and not any(split.warnings)
    assert split.truth.rows.frame.tolist() == [1, 2, 4] and split.truth.rows.box.tolist() == [[16, 8, 32, 16]] * 3
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("images/set/data.yaml", "val: ../images"),
        ("images/set/own.yml", "validation: [images/]\ndownload: raise SystemExit"),
        ("images/set/data.yaml", "path: set\nval: .\\images"),
        ("images/data.yaml", "path: set\nval: images"),
        ("images/configs/data.yaml", "path: set\nval: images"),
        ("far/away/data.yaml", "path: {root}/images/set\nval: images"),
        ("far/away/data.yaml", "path: work/../images/set\nval: images"),
        ("far/away/data.yaml", "path: set\nval: images"),
        ("images/set/data.yaml", "val: lists/dotted.txt"),
        ("images/set/data.yaml", "val: [lists/first.txt, images/b.jpg]"),
        ("images/set/data.yaml", "val: linked"),
    ],
)
def test_the_ways_to_name_a_split(place, text, tmp_path, monkeypatch):
    """The working folder is the topmost, and Ultralytics' data folder its images/."""
    lay_out(home := tmp_path / "images" / "set", {"a.jpg": LINE, "b.jpg": LINE}).unlink()
    write(home / "lists" / "dotted.txt", "\ufeff./../images/b.jpg \r\n\r\n.\\..\\images\\a.jpg")
    write(home / "lists" / "first.txt", '"images/a.jpg"\n')
    (home / "linked").symlink_to(home / "images")
    write(tmp_path / "Ultralytics" / "settings.json", json.dumps({"datasets_dir": str(tmp_path / "images")}))
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    root = write(tmp_path / place, text.format(root=tmp_path) + "\nnc: 2")
    for split in (opened(root), opened(root.parent)):
        assert split.ids == ["a", "b"] and len(split.truth.rows) == 2 and not any(split.warnings)
        assert split.truth.categories == ["class_0", "class_1"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("path: /content/gone\nval: images", "not in the path /content/gone"),
        ("val: [images, images/a.jpg]", "1 repeat of an image"),
        ("val: list.txt", "1 line with no image's path: 'image,label'"),
    ],
)
def test_a_doubtful_split_gets_a_warning(text, warning, tmp_path):
    write(tmp_path / "list.txt", "image,label\n./images/a.jpg")
    split = opened(lay_out(tmp_path, {"a.jpg": LINE}, f"{text}\nnc: 1"))
    assert split.ids == ["a"] and warning in split.warnings[0]


def test_labels_that_are_elsewhere_get_a_warning(tmp_path):
    assert f"would be {tmp_path}/labels/a.txt" in opened(lay_out(tmp_path, {"a.jpg": None})).warnings[0]


def test_names(tmp_path):
    root = lay_out(tmp_path, {"a.jpg": LINE}, "test: images\nnc: '3'\nnames:\n  2: 7\n  '0': cat\n  1: cat")
    assert opened(root, split="test").truth.categories == ["cat (0)", "cat (1)", "7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val: images\nnames: [cat", "line 2 is not valid YAML"),
        ("val: images\nnames: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("epochs: 100", "neither names nor nc"),
        ("val: images\nnc: 1.5", "nc must be the number of classes"),
        ("val: images\nnc: 3\nnames: [cat]", "nc is 3, but names has 1"),
        ("val: images\nnames: {1: cat, 2: dog}", "lacks class 0"),
        ("val: images\nnames: cat, dog", "names must be a list"),
        ("train: images\nvalid: images\nval:\nnc: 1", "no split 'val'. Splits there: train, valid"),
        ("val: {a: b}\nnc: 1", "val must be a folder"),
        ("val: labels\nnc: 1", "no file ends in"),
        ("val: gone\nnc: 1\ndownload: touch ran", "cannot find the images.*gone.*never runs a download"),
    ],
)
def test_a_faulty_description_is_named(text, message, tmp_path):
    with pytest.raises(GpuevalError, match=f"data.yaml.*{message}"):
        opened(lay_out(tmp_path, {"a.jpg": LINE}, text))


def test_a_folder_needs_one_description(tmp_path):
    with pytest.raises(GpuevalError, match=r"Cannot find data\.yaml"):
        opened(tmp_path)
    write(tmp_path / "hyp.yaml", "")
    root = lay_out(tmp_path, {"a.jpg": LINE})
    assert opened(tmp_path).ids == ["a"]
    root.rename(tmp_path / "pets.yaml")
    with pytest.raises(GpuevalError, match=r"has hyp\.yaml, pets\.yaml"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("lines", "more", "boxes"),
    [
        (f"\ufeff{LINE}\r\n\r\n 0.0\t.5 5e-1 0.50 0.5 ", "", [[16, 8, 32, 16]]),
        (f"{TRIANGLE}\n{TRIANGLE}\n0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75", "", [[16, 8, 32, 16]] * 2),
        (f"{LINE} 0.1 0.1 2 0 0 0\n{LINE} 0.2 0.1 2 0 0 0", "kpt_shape: [2, 3]", [[16, 8, 32, 16]]),
        ("1 1 -0.0078125 1 0", "", [[32, -0.25, 64, 0]]),
        ("0 0.5 0.5 1.25 0.5 1 1", "", [[32, 16, 48, 16]]),  # only the box is held to the limits
    ],
)
def test_label_lines(lines, more, boxes, tmp_path):
    assert opened(lay_out(tmp_path, {"a.jpg": lines}, f"val: images\nnc: 2\n{more}")).truth.rows.box.tolist() == boxes


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("0 0.5 1.02 0.5 0.5", "line 3: a coordinate is not a fraction"),
        ("0 -0.02 0.5 0.5 0.5", "line 3: a coordinate"),
        ("0 0.5 nan 0.5 0.5", "line 3: a coordinate"),
        ("0 0.5 0.5 -0.001 0.5", "line 3: the width or the height is negative"),
        (HIT, "line 3: .*6 fields"),
        ("0 0.5 0.5 0.5", "line 3: .*4 fields"),
        (f"{TRIANGLE} 0.5", "line 3: .*8 fields"),
        ("cat 0,5 0,5 0,5 0,5", "line 3: .*decimal points"),
        *(
            (f"{label} 0.5 0.5 0.5 0.5", "line 3: the class is not a whole number from 0 to 1")
            for label in (2, -1, 0.5)
        ),
        (TRIANGLE, "mixes boxes with polygons"),
    ],
)
def test_one_fault_leaves_out_the_image_and_its_results(line, fault, tmp_path):
    root = lay_out(tmp_path, {"a.jpg": f"{LINE}\n\n{line}", "b.jpg": LINE})
    with pytest.warns(gpueval.GpuevalWarning, match=f"Left out 1 image of 2 .*a.txt,? {fault}"):
        result = score(root, {"a.txt": "0 0.1 0.1 0.1 0.1 0.9", "b.txt": HIT})
    assert (result.frames, result.metrics["AP"]) == (1, 1)


def test_images_that_are_left_out_keep_their_place_in_a_list(tmp_path):
    root = lay_out(tmp_path, {"a.jpg": LINE, "b.jpg": LINE, "c.jpg": "x", "d.jpg": None})
    write(tmp_path / "images" / "a.jpg", "cut short")
    miss, hit = data.as_dicts([(0, 0, 0.9, (0, 0, 4, 4)), (1, 0, 0.1, (16, 8, 32, 16))], 2)
    nothing = data.as_dicts([], 1)[0]
    for outputs in ([miss, hit, miss, nothing], [hit, nothing], {"a": miss, "b.jpg": hit, "d": nothing}):
        result = gpueval.score(outputs, "yolo", root=root)
        assert result.metrics["AP"] == 1 and "a.jpg" in said(result) and "c.txt" in said(result)
    with pytest.raises(GpuevalError, match=r"Every image is left out.*a\.txt, line 1"):
        opened(lay_out(tmp_path / "pixels", {"a.jpg": "0 32 16 32 16"}))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", [None, 3, 5, 6, 8])
def test_sizes_are_those_of_the_upright_pixels(suffix, orientation, tmp_path):
    root = lay_out(tmp_path, {f"a.{suffix}": LINE})
    write_image(path := tmp_path / "images" / f"a.{suffix}", orientation=orientation)
    upright = (32, 64) if orientation in (5, 6, 8) else (64, 32)
    assert opened(root).truth.size_of(0) == read_rgb(path, exif=True).shape[1::-1] == upright


def test_result_files_of_images_in_subfolders(tmp_path):
    root = lay_out(tmp_path, {"a/1.jpg": LINE, "b/1.jpg": None, "b/2.jpg": LINE, "2.jpg": None})
    assert score(root, {"a_1.txt": HIT, "b_2.txt": HIT, "2.txt": "", "classes.txt": "cat"}).metrics["AP"] == 1
    with pytest.raises(GpuevalError, match=r"'1' is ambiguous.*a/1\.jpg, b/1\.jpg"):
        score(root, {"1.txt": HIT})
    with pytest.raises(GpuevalError, match="1 is ambiguous"):
        gpueval.score([record(1)], "yolo", root=root)
    root = lay_out(tmp_path / "older", {"a/1.jpg": LINE, "b/2.jpg": LINE})
    assert score(root, {"1.txt": HIT, "2.TXT": HIT}).metrics["AP"] == 1
    with pytest.raises(GpuevalError, match=r"1\.txt, a_1\.txt are all results for a/1\.jpg"):
        score(root, {"1.txt": HIT, "a_1.txt": HIT})
    root = lay_out(tmp_path / "left out", {"a/x/1.jpg": LINE, "a/y/1.jpg": None, "b/1.jpg": "x"})
    assert score(root, {"x_1.txt": HIT}).metrics["AP"] == score(root, {"a_x_1.txt": HIT}).metrics["AP"] == 1


def test_image_ids(tmp_path):
    root = lay_out(tmp_path, dict.fromkeys(["000042.png", "x.1.jpg", "7.jpg", "07.jpg", f"{10**25}.jpg"], LINE))
    records = [record(42), record("x.1"), record(7, file_name="07.jpg"), record("7"), record(10**25)]
    path = write(tmp_path / "val2" / "predictions.json", json.dumps(records))
    assert [gpueval.score(own, "yolo", root=root).metrics["AP"] for own in (records, path, path.parent)] == [1] * 3
    with pytest.raises(GpuevalError, match="unknown images, such as 43"):
        gpueval.score([*records, record(43)], "yolo", root=root)


@pytest.mark.parametrize(
    ("ids", "option", "classes", "warns"),
    [
        ([0, 11], None, [0, 11], False),
        ([1, 13, 90], None, [0, 11, 79], False),
        ([1, 13, 80], None, [0, 12, 79], False),
        ([1, 13], None, [0, 12], True),
        ([1, 13], 0, [1, 13], False),
        ([1, 13], "1", [0, 12], False),
        ([1, 13], "COCO", [0, 11], False),
        (OFFICIAL_IDS, None, list(range(80)), False),
    ],
)
def test_category_ids(ids, option, classes, warns, tmp_path):
    root = lay_out(tmp_path, {"1.jpg": "\n".join(f"{own}{LINE[1:]}" for own in classes)}, "val: images\nnc: 80")
    result = gpueval.score([record(1, own) for own in ids], "yolo", root=root, category_ids=option)
    assert result.metrics["AP"] == 1 and ("category_ids=" in said(result)) == warns


def test_unknown_classes_are_dropped_with_a_warning(tmp_path):
    root = lay_out(tmp_path, {"1.jpg": LINE})
    for result in (
        score(root, {"1.txt": f"{HIT}\n5{HIT[1:]}"}),
        gpueval.score([record(1), record(1, 5)], "yolo", root=root),
    ):
        assert result.metrics["AP"] == 1 and "Dropped 1 detection of unknown classes: 5." in said(result)
    for option, message in (("coco", "needs COCO's 80 classes"), (2, "must be 0, 1 or 'coco'")):
        with pytest.raises(GpuevalError, match=message):
            gpueval.score([record(1)], "yolo", root=root, category_ids=option)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": HIT, "b.txt": f"\n{LINE}"}, r"b\.txt, line 2.*save_conf=True"),
        ({"b.txt": f"{HIT}\n{TRIANGLE} 0.9"}, r"b\.txt, line 2.*8 fields"),
        ({"a.txt": "0 0.5 nan 0.5 0.5 0.9"}, r"a\.txt, line 1.*NaN"),
        ({"a.txt": "0.9 0.5 0.5 0.5 0.5 0"}, "class must be a whole number"),
        ({"a.txt": "0,0.5,0.5,0.5,0.5,0.9"}, "separated by spaces"),
        ({"a.txt": HIT, "c.txt": HIT}, "unknown images, such as 'c'"),
        ({"a.jpg.txt": HIT}, "Leave out the folder and the ending"),
        ({"weights.pt": ""}, r"no \.txt files.*only weights\.pt"),
        ({"predictions.json": '[{"image_id": "a"}]'}, "missing required field"),
        ({"predictions.json": json.dumps([record("a", score=float("nan"))])}, "Frame a: scores hold NaN"),
        ({}, "Cannot read"),
    ],
)
def test_faulty_results_are_named(files, message, tmp_path):
    with pytest.raises(GpuevalError, match=message):
        score(lay_out(tmp_path, {"a.jpg": LINE, "b.jpg": LINE}), files)


def test_lines_are_parsed_in_pieces(tmp_path, monkeypatch):
    world = data.random_world(0, frames=9)
    root, folder = data.write_data_set(tmp_path, world), data.write_results(tmp_path / "val" / "labels", world)
    whole = gpueval.score(folder.parent, "yolo", root=root).metrics["AP"]
    monkeypatch.setattr("gpueval.datasets.yolo.results._LINES_AT_ONCE", 10)
    assert gpueval.score(folder, "yolo", root=root).metrics["AP"] == whole > 0


@pytest.mark.parametrize("damaged", ["data.yaml", "list.txt", "labels/a.txt", "found/a.txt", "a.json"])
def test_damaged_files_end_in_a_result_or_our_error(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr("gpueval.tasks.detection.protocols.yolo.protocol.check_yolo", lambda *_: [])
    root = lay_out(tmp_path, {"a.png": f"{LINE}\n1{LINE[1:]}"}, "path: .\nval: [list.txt]\nnc: 2\nnames: {0: a, 1: b}")
    for name, text in {"list.txt": "./images/a.png", "found/a.txt": HIT, "a.json": json.dumps([record("a")])}.items():
        write(tmp_path / name, text)
    results = tmp_path / (damaged if damaged == "a.json" else "found")
    fuzz(tmp_path / damaged, lambda: gpueval.score(results, "yolo", root=root, convention="ultralytics"))


def test_the_command(tmp_path, capsys):
    root = lay_out(tmp_path, {"1.jpg": LINE})
    path = write(tmp_path / "found.json", json.dumps([record(1, 1)]))
    flags = [f"--root={root}", f"--results={path}", "--convention=ultralytics", "--category-ids=1"]
    assert main(["score", "yolo", *flags]) == main(["doctor", "yolo", f"--root={root}"]) == 0
    assert "ultralytics rules" in (printed := capsys.readouterr().out) and "99.5" in printed


@pytest.mark.parametrize("benchmark", ["coco", "voc07"])
def test_other_benchmarks_name_this_one(benchmark, tmp_path):
    with pytest.raises(GpuevalError) as caught:
        gpueval.score([], benchmark, root=tmp_path)
    assert "yolo" not in str(caught.value)
    for root in (lay_out(tmp_path, {"1.jpg": LINE}), tmp_path):
        with pytest.raises(GpuevalError, match="the benchmark is yolo"):
            gpueval.score([], benchmark, root=root)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # Pillow's
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_damaged_header_gives_a_size_or_our_error(suffix, tmp_path):
    write_image(path := tmp_path / f"a.{suffix}", (4, 2), orientation=6)
    fuzz(path, lambda: read_image_shape(path, exif=True), rounds=1000)
