"""A run over the `scene` fixture's data that notes each frame it sees, and meets the fate that $FATE names."""

import atexit
import json
import os
import signal
import sys
import time
from pathlib import Path

import gpueval
from tests.tasks.detection.voc import data


class Mortal(data.FrameDetector):
    def forward(self, images):
        frame, fate = images[0].shape[2] - 40, os.environ.get("FATE", "")
        if fate == f"kill at {frame}":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == f"raise at {frame}":
            raise ZeroDivisionError("the planted fault")
        with open(Path(sys.argv[2]) / "seen", "a") as log:
            print(frame, file=log)
        time.sleep(float(os.environ.get("SECONDS_A_FRAME", "0.1")))
        return super().forward(images)


if __name__ == "__main__":
    atexit.register(lambda: print("threads:", [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]))
    root, out = map(Path, sys.argv[1:])
    settings = {"root": root, "categories": data.NAMES, "batch_size": 1, "progress": False, "device": "cpu"}
    model = Mortal(data.random_scene(3, 7)[1], 7)
    result = gpueval.evaluate(model, "voc07", save=out / "saved", resume=True, **settings)
    (out / f"rank {os.environ.get('RANK', 0)}.json").write_text(json.dumps(result.metrics))
