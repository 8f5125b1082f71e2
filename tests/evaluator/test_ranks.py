import json

import numpy as np

from tests.evaluator.ranks_job import IMAGES, answer, scenes
from tests.processes import torchrun
from tests.tasks.detection.coco import data as coco


def test_21_images_on_two_ranks_give_exactly_the_one_rank_number(tmp_path):
    made = {benchmark: coco.random_scene(benchmark, 0, IMAGES - 1, each=2) for benchmark in coco.KINDS}
    for benchmark, (truth, _) in made.items():
        coco.write_data_set(tmp_path / benchmark, benchmark, truth)
    torchrun(2, "-m", "tests.evaluator.ranks_job", tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    for benchmark, options, dicts in scenes():
        expected = answer(benchmark, options, dicts, range(IMAGES))
        assert expected[0] == IMAGES
        for got in (*reports[0][benchmark].values(), *reports[1][benchmark].values()):
            np.testing.assert_equal(got, expected)
    for report in reports:
        for benchmark, scene in made.items():
            coco.assert_agrees(report[f"evaluate {benchmark}"], coco.reference(benchmark, *scene))
        unpadded, padded = report["no ids"]
        np.testing.assert_equal(unpadded, expected)
        assert padded[0] == IMAGES + 1 and "counts twice" in padded[2][0]
