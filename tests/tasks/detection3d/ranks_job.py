"""Evaluates the street scene's detector, noting each frame that it sees. It is killed at the frame $FATAL."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import gpueval
from tests.tasks.detection3d import data


def model(points):
    frame = int(points[0][0, 3])
    if os.environ.get("FATAL") == str(frame):
        os.kill(os.getpid(), signal.SIGKILL)
    with open(Path(sys.argv[2]) / "seen", "a") as log:
        print(frame, file=log)
    time.sleep(0.1)
    return data.LidarDetector(data.street_scene())(points)


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    settings = {"root": root, "progress": False, "device": "cpu"}
    whole = gpueval.evaluate(model, "kitti", batch_size=1, save=out / "saved", resume=True, **settings)
    # One frame leaves the second rank without work.
    one = gpueval.evaluate(data.LidarDetector(data.street_scene()), "kitti", limit=1, **settings)
    (out / "metrics.json").write_text(json.dumps([whole.metrics, one.metrics]))
