"""Evaluates the walkers, notes each frame that it sees, and is killed at the frame that $FATE names."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import gpueval
from tests.tasks.pose import data


class Mortal(data.Replay):
    def answer(self, poses):
        if str(self.seen[-1]) == os.environ.get("FATE"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)  # so that a checkpoint is due after the first sequence
        return super().answer(poses)


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    model, settings = Mortal(data.walkers()), {"root": root, "joints": "posetrack18", "progress": False}
    result = gpueval.evaluate(model, "posetrack18", batch_size=1, save=out / "saved", resume=True, **settings)
    report = {"all": result.metrics, "seen": model.seen[:]}
    report["one sequence"] = gpueval.evaluate(model, "posetrack18", limit=3, **settings).metrics
    (out / "report.json").write_text(json.dumps(report))
