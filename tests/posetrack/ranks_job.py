"""Run under torchrun: evaluates the walkers, and writes each rank's metrics and the frames that it saw."""

import json
import os
import sys
from pathlib import Path

import gpueval
from tests.posetrack import data

if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    model, settings = data.Replay(data.walkers()), {"root": root, "joints": "posetrack18", "progress": False}
    report = {"all": gpueval.evaluate(model, "posetrack18", batch_size=2, **settings).metrics, "seen": model.seen[:]}
    report["one sequence"] = gpueval.evaluate(model, "posetrack18", limit=3, **settings).metrics
    (out / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
