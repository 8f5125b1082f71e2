"""Runs a batched and a random tracker on this rank's share of the films, and saves the results."""

import sys
from pathlib import Path

import gpueval
from tests.tasks.tracking import data


def run_both(root, out):
    settings = {"root": root, "progress": False, "repetitions": 2, "device": "cpu"}
    gpueval.evaluate(data.Matcher(), "vot2018", tracker_config=data.TINY_CONFIG, save=out / "batched", **settings)
    gpueval.evaluate(data.Jittery, "vot2018", save=out / "random", **settings)
    gpueval.evaluate(data.Static(), "otb100", root=root, limit=1, save=out / "idle rank", progress=False)


if __name__ == "__main__":
    run_both(*map(Path, sys.argv[1:]))
