"""Ranks whose batch-norm statistics differ evaluate together, and rank 1 comes late."""

import sys
import time

import torch
import torch.distributed as dist

import gpueval
from gpueval.engine import ranks
from tests.tasks.detection.voc import data


class Normalised(data.FrameDetector):
    def __init__(self):
        super().__init__(data.random_scene(3, 7)[1], 7)
        self.norm = torch.nn.BatchNorm1d(1)

    def forward(self, images):
        return [one | {"boxes": one["boxes"] + self.norm.running_mean} for one in super().forward(images)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, rank, ranks._PATIENCE_SECONDS = Normalised(), dist.get_rank(), 1
    model.norm.running_mean += 9 * rank
    for _ in range(2):  # the first call opens a group, and the second finds it open
        time.sleep(2.5 * rank)
        result = gpueval.evaluate(model, "voc07", root=sys.argv[1], categories=data.NAMES, progress=False)
    print(f"mAP {result.metrics['mAP']} mean {model.norm.running_mean.item():g}", flush=True)
    dist.destroy_process_group()
