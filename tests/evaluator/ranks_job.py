"""Run under torchrun: scores 21 images under several shardings, and writes each rank's answers."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler

import gpueval
from tests.evaluator.test_voc import voc_dicts
from tests.tasks.detection.coco import data as coco
from tests.tasks.detection.voc import data as voc

IMAGES = 21


def scenes():
    """Each benchmark's options, predictions and targets."""
    yield "voc07", {"categories": voc.NAMES}, voc_dicts(*voc.random_scene(0, IMAGES), IMAGES)
    for benchmark in coco.KINDS:
        truth, results = coco.random_scene(benchmark, 0, IMAGES - 1, each=2)
        yield benchmark, {}, [list(coco.as_dicts(truth, rows).values()) for rows in (results, truth["annotations"])]


def answer(benchmark, options, dicts, share):
    evaluator = gpueval.Evaluator(benchmark, **options)
    for first in range(0, len(share), 4):
        evaluator.update(*([column[index] for index in share[first : first + 4]] for column in dicts))
    result = evaluator.compute()
    return [result.frames, result.metrics, result.warnings]


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo")
    every = list(range(IMAGES))
    shares = {
        "padded": list(DistributedSampler(every)),
        "11 and 10": every[11:] if rank else every[:11],
        "empty": every if rank else [],
    }
    report = {}
    for benchmark, options, dicts in scenes():
        report[benchmark] = {name: answer(benchmark, options, dicts, share) for name, share in shares.items()}
        if rank == 0:
            report[benchmark]["alone"] = answer(benchmark, options | {"distributed": False}, dicts, every)
        if benchmark in coco.KINDS:
            model = coco.Model({int(t["image_id"]): p for p, t in zip(*dicts, strict=True)})
            root = folder / benchmark
            report[f"evaluate {benchmark}"] = gpueval.evaluate(model, benchmark, root=root, progress=False).metrics
    nameless = [dicts[0], [target | {"image_id": None} for target in dicts[1]]]
    report["no ids"] = [answer(benchmark, {}, nameless, share) for share in (every[rank::2], shares["padded"])]
    (folder / f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
