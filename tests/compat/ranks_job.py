"""Run under torchrun: a validation loop with `CocoEvaluator` under several shardings. Writes each rank's arrays."""

import pickle
import sys
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler

from gpueval.compat import CocoEvaluator
from tests.tasks.detection.coco import data

IMAGES = 7


def validate(evaluator, outputs):
    for first in range(0, len(outputs), 3):
        evaluator.update(dict(outputs[first : first + 3]))
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank, every, report = torch.distributed.get_rank(), range(IMAGES), {}
    for benchmark, kind in data.KINDS.items():
        truth, results = data.random_scene(benchmark, 0, IMAGES - 1)
        outputs = list(data.as_dicts(truth, results).items())
        for name, share in {"padded": DistributedSampler(every), "empty": every if rank else ()}.items():
            evaluator = CocoEvaluator(data.load(truth)[0], [kind])
            report[benchmark, name] = validate(evaluator, [outputs[index] for index in share])[kind].eval
    Path(sys.argv[1], f"{rank}.pickle").write_bytes(pickle.dumps(report))
    torch.distributed.destroy_process_group()
