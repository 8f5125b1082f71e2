"""Runs a model on each of COCO's benchmarks, and writes this rank's metrics to its own folder."""

import json
import sys
from pathlib import Path

import gpueval
from tests.tasks.detection.coco import data

if __name__ == "__main__":
    root = Path(sys.argv[1])
    for benchmark in data.KINDS:
        truth, results = data.random_scene(benchmark, 0)
        data.write_data_set(root / benchmark, benchmark, truth)
        model = data.Model(data.as_dicts(truth, results))
        result = gpueval.evaluate(model, benchmark, root=root / benchmark, device="cpu", progress=False)
        (root / f"{benchmark}.json").write_text(json.dumps(result.metrics))
