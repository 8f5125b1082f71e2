"""Evaluates every registered benchmark under torchrun, and writes each rank's metrics and refusals."""

import json
import os
import sys
from pathlib import Path

import pytest

from gpueval import GpuevalError
from gpueval.catalog import known_benchmarks
from tests.scenes import make_scene

if __name__ == "__main__":
    folder, rank, report = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    for name in (benchmark.name for benchmark in known_benchmarks()):
        scene = make_scene(name, folder / str(rank) / name)
        report[name] = scene.evaluate(batch_size=2).metrics
        scene.evaluate(save=None if rank else folder / name)
        report[f"{name}, saved by rank 0"] = scene.score(folder / name).metrics
        with scene.changing(lambda values: values / (1 + rank)), pytest.raises(GpuevalError) as caught:
            scene.evaluate()
        report[f"{name}, other model"] = str(caught.value)
        with pytest.raises(GpuevalError) as caught:
            scene.evaluate(limit=2 + rank)
        report[f"{name}, other frames"] = str(caught.value)
    (folder / f"{rank}.json").write_text(json.dumps(report))
