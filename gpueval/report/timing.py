"""Where the time went."""

from collections.abc import Mapping

from gpueval.report.content import Cell, Section, Sheet

_REMEDIES = {
    "reading": "keep the data set and the results on a local disk",
    "loading": "raise num_workers, or put the frames on a local disk",
    "preprocessing": "raise batch_size, or make preprocess cheaper",
    "model": "use more ranks with torchrun or, if it takes batches, raise batch_size or try autocast=True",
    "postprocessing": "raise batch_size, and see that `gpueval doctor` reports the triton backend",
    "gathering": "the ranks finished far apart or the network is slow; use GPUs of one kind",
    "scoring": "use device='cuda'",
}


def time_section(timings: Mapping[str, float], steps: Mapping[str, Mapping[str, float]]) -> Section:
    total = timings["total"]
    rows: list[list[Cell]] = [
        [stage, timings[stage], int(own["count"]), *(own[key] * 1000 for key in ("mean", "p95", "max"))]
        for stage, own in steps.items()
    ]
    slowest = max(steps, key=lambda stage: timings[stage])
    remedy = f": {_REMEDIES[slowest]}" if slowest in _REMEDIES else ""
    finding = f"The bottleneck is {slowest}, with {timings[slowest] / total:.0%} of {total:.2f} s{remedy}."
    columns = ["stage", "seconds", "steps", "mean ms", "95th percentile ms", "slowest ms"]
    return Section("Where the time went", [finding], [Sheet("time", columns, rows)])
