"""Run under torchrun: evaluates the `scene` fixture's detector in several ways, and writes each rank's metrics."""

import json
import os
import sys
from pathlib import Path

import torch

import gpueval
from tests.tasks.detection.voc import data

if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    rank, model = os.environ["RANK"], data.FrameDetector(data.random_scene(3, 7)[1], 7)

    def metrics(model, **options):
        return gpueval.evaluate(model, "voc07", root=root, categories=data.NAMES, progress=False, **options).metrics

    report = {
        "batch 1": metrics(model, batch_size=1),
        "batch 5": metrics(model, batch_size=5, save=out / f"saved by {rank}"),
        "two frames": metrics(model, limit=2),
    }
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    report["ddp"] = metrics(torch.nn.parallel.DistributedDataParallel(model), batch_size=2)
    (out / f"{rank}.json").write_text(json.dumps(report))
