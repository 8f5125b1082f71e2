"""Clips of the conformance cases' real videos, in a layout that every tracking toolkit reads."""

import json

import numpy as np

from tests.tasks.tracking.data import file_rows, write_rows

VIDEOS = {
    "OTB100": ("otb-frames/OTB100/Crossing", "groundtruth_rect.txt", "img", "img/{:04}.jpg"),
    "VOT2018": ("vot-frames/VOT2018/bag", "groundtruth.txt", "color", "{:08}.jpg"),
}
TAGS = ("camera_motion", "illum_change", "motion_change", "size_change", "occlusion")


def write_clips(cases, parent, dataset, clips):
    """parent/dataset, with a sequence for each name and choice of frames in `clips`, and pysot's JSON."""
    source, truth_file, images, form = VIDEOS[dataset]
    source, root, described = cases("tracking") / source, parent / dataset, {}
    truth = np.array([line.replace(",", " ").split() for line in (source / truth_file).read_text().splitlines()], float)
    for name, frames in clips.items():
        rows = truth[frames].tolist()
        write_rows(root / name / truth_file, rows)
        links = [root / name / form.format(number) for number in range(1, len(rows) + 1)]
        links[0].parent.mkdir(exist_ok=True)
        for link, image in zip(links, np.array(sorted((source / images).iterdir()))[frames], strict=True):
            link.symlink_to(image)
        described[name] = {"video_dir": name, "init_rect": rows[0], "gt_rect": rows, "attr": []}
        described[name] |= {"img_names": list(map(str, links))} | {tag: [0] * len(rows) for tag in TAGS}
    (root / "list.txt").write_text("\n".join(clips))
    (root / f"{dataset}.json").write_text(json.dumps(described))
    return root


def largest_difference(ours, theirs, dataset, names):
    """In pixels, between two folders of results. Their markers must be equal."""
    form = "{0}.txt" if dataset == "OTB100" else "baseline/{0}/{0}_001.txt"
    own, other = ([row for name in names for row in file_rows(top / form.format(name))] for top in (ours, theirs))
    assert [row if len(row) == 1 else len(row) for row in own] == [row if len(row) == 1 else len(row) for row in other]
    return np.abs(np.concatenate(own) - np.concatenate(other)).max()
