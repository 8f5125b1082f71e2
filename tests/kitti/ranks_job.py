"""Run under torchrun: evaluates the street scene's detector in several ways, and writes each rank's metrics."""

import json
import os
import sys
from pathlib import Path

import gpueval
from tests.kitti import data

if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    model = data.LidarDetector(data.street_scene())
    ways = ({"batch_size": 2}, {"limit": 1})
    report = [gpueval.evaluate(model, "kitti", root=root, progress=False, **way).metrics for way in ways]
    (out / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
