"""Evaluates every registered benchmark under torchrun, and writes each rank's metrics."""

import json
import os
import sys
from pathlib import Path

from gpueval.catalog import known_benchmarks
from tests.scenes import make_scene

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    scenes = (make_scene(benchmark.name, folder / rank / benchmark.name) for benchmark in known_benchmarks())
    (folder / f"{rank}.json").write_text(json.dumps({own.name: own.evaluate(batch_size=2).metrics for own in scenes}))
