"""SiamRPN++'s real results on OTB100 (59,035 frames) and VOT2018 (21,356), from files to number. The 15 repetitions are
15 copies of the one run. got10k's report runs without listing images; for VOT it computes no EAO, and like vot-toolkit
it follows other rules, so their numbers differ from ours. pysot runs from the checkout in $GPUEVAL_TOOLKITS, on its
JSON file and without opening an image. Lockstep runs the AlexNet SiamRPN with seeded weights over real frames, against
the same tracker with one slot and OpenCV's crops.
"""

import importlib
import io
import json
import shutil
import sys
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

import gpueval
from benchmarks.cases import case_folder, scoring
from benchmarks.harness import Bench, scratch_folder
from gpueval.datasets.tracking.videos import Video, split_tracks
from gpueval.datasets.tracking.vot import image_size, read_vot
from gpueval.files import write_file
from gpueval.structures.tracks import TAGS

_CASES = (
    ("otb100", "otb100-siamrpnpp", "../otb100-ccot/OTB100", "results/SiamRPN++"),
    ("vot2018", "vot2018-siamrpnpp", "VOT2018", "results/SiamRPNpp"),
)


def otb(bench: Bench) -> None:
    root = case_folder("tracking") / "otb100-ccot" / "OTB100"
    results = case_folder("tracking") / "otb100-siamrpnpp" / "results" / "SiamRPN++"
    if not (got10k := bench.peer("got10k.experiments")):
        return
    with scratch_folder() as scratch:
        for path in results.iterdir():
            shutil.copy(path, scratch / path.name.replace("Human4-2", "Human4").replace("-", "."))

        class WithoutImages(got10k.otb.OTB):
            def __getitem__(self, index: int) -> tuple[None, Any]:
                truth = np.loadtxt(io.StringIO(Path(self.anno_files[index]).read_text().replace(",", " ")))
                return None, truth[5:] if self.seq_names[index] == "Tiger1" else truth

        class Experiment(got10k.ExperimentOTB):
            def __init__(self) -> None:  # the original would download what it misses
                self.dataset, self.nbins_iou, self.nbins_ce = WithoutImages(str(root), download=False), 21, 51
                self.result_dir, self.report_dir = str(scratch.parent), str(scratch.parent)

        def report(plots: bool) -> float:
            experiment = Experiment()
            if not plots:
                experiment.plot_curves = lambda names: None
            score = experiment.report([scratch.name])[scratch.name]["overall"]["success_score"]
            got10k.otb.plt.close("all")
            return score

        bench.race(
            "OTB100 from files",
            lambda: gpueval.score(results, "otb100", root=root, device=bench.device).metrics["success_auc"],
            {"got10k": lambda: report(True), "got10k without its two plots": lambda: report(False)},
            agree=1e-4,
            aim=2,
        )


def vot(bench: Bench) -> None:
    root = case_folder("tracking") / "vot2018-siamrpnpp" / "VOT2018"
    results = root.parent / "results" / "SiamRPNpp" / "baseline"
    videos = read_vot(root, "vot2018", None, None)
    files = [
        (root / video.name / "groundtruth.txt", results / video.name / f"{video.name}_001.txt", image_size(video))
        for video in videos
    ]

    def ours(folder: Path) -> float:
        return gpueval.score(folder, "vot2018", root=root, device=bench.device).metrics["accuracy"]

    peers = {}
    if toolkit := bench.peer("vot.analysis.supervised"):
        run = partial(_vot_toolkit, toolkit, bench.peer("vot.region.io").read_trajectory)
        run(files[:3])  # numba compiles it
        peers["vot-toolkit"] = partial(run, files)
    if got10k := bench.peer("got10k.utils.metrics"):
        peers["got10k"] = lambda: _got10k_accuracy(got10k, files)
    with scratch_folder() as scratch:
        for count, (_, path, _) in product((1, 15), files):
            (folder := scratch / str(count) / "baseline" / path.parent.name).mkdir(parents=True)
            for number in range(1, count + 1):
                shutil.copy(path, folder / f"{folder.name}_{number:03}.txt")
        _describe(videos, scratch / "VOT2018.json")
        has_pysot = bench.peer("toolkit.evaluation", "pysot")
        for count, work, others in ((1, "VOT2018 from files", peers), (15, "VOT2018, 15 repetitions", {})):
            pysot = {"pysot": partial(_pysot, scratch, str(count), videos)} if has_pysot else {}
            bench.race(work, partial(ours, scratch / str(count)), pysot | others, agree=0.02, aim=3)


def _describe(videos: list[Video], path: Path) -> None:
    content = {}
    for video in videos:
        regions = [row[~np.isnan(row)].tolist() for row in video.truth.region]
        tags = {tag: [*map(int, video.tags.get(tag, [])), *[0] * len(video)][: len(video)] for tag in TAGS}
        names = {"video_dir": video.name, "img_names": [video.name] * len(video)}
        content[video.name] = names | {"init_rect": regions[0], "gt_rect": regions} | tags
    path.write_text(json.dumps(content))


def _pysot(folder: Path, tracker: str, videos: list[Video]) -> float:
    """Its accuracy, after its EAO."""
    toolkit, blank = importlib.import_module("toolkit.evaluation"), lambda path: np.zeros((1, 1))
    with mock.patch("cv2.imread", blank), mock.patch("PIL.Image.open", blank), mock.patch("sys.stderr", sys.stdout):
        dataset = importlib.import_module("toolkit.datasets").VOTDataset("VOT2018", str(folder))
    for video in videos:
        dataset[video.name].width, dataset[video.name].height = image_size(video)
    dataset.set_tracker(str(folder), [tracker])
    overlaps = toolkit.AccuracyRobustnessBenchmark(dataset).eval()[tracker]["overlaps"]
    toolkit.EAOBenchmark(dataset).eval()
    return float(np.nanmean(np.concatenate(list(overlaps.values()))))


def _vot_toolkit(toolkit: Any, read: Any, files: list[tuple[Path, Path, tuple[int, int]]]) -> float:
    """Its accuracy, after its EAO curve."""
    sequences = [SimpleNamespace(groundtruth=read(str(t)).copy, run=read(str(r)), size=size) for t, r, size in files]
    experiment = SimpleNamespace(gather=lambda _, sequence: [SimpleNamespace(regions=sequence.run.copy)])
    toolkit.EAOCurve().subcompute(experiment, None, sequences, [])
    accuracies = [toolkit.compute_accuracy(sequence.run, sequence)[0] for sequence in sequences]
    return float(np.average(accuracies, weights=[len(sequence.run) for sequence in sequences]))


def _got10k_accuracy(metrics: Any, files: list[tuple[Path, Path, tuple[int, int]]]) -> float:
    """Its own VOT report does not run on NumPy 2, so this calls its overlap once for each counted frame."""
    overlaps = []
    for truth_file, result, size in files:
        truth = np.loadtxt(truth_file, delimiter=",")
        rows = result.read_text().split()
        for frame, row in enumerate(rows):
            if len(row) > 1 and "1" not in rows[max(frame - 9, 0) : frame]:
                overlaps.append(metrics.poly_iou(np.array(row.split(","), float), truth[frame], size))
    return float(np.mean(overlaps))


def checks(bench: Bench) -> None:
    for benchmark, case, root, results in _CASES:
        folder = case_folder("tracking") / case
        score = partial(gpueval.score, folder / results, benchmark, root=folder / root, device=bench.device)
        bench.checks(benchmark.upper(), score)


def scaling(bench: Bench) -> None:
    for benchmark, case, root, results in _CASES:
        folder = case_folder("tracking") / case
        split, tracks, _ = scoring(benchmark, folder / root, folder / results, bench.device)
        runs = split_tracks(split.videos, tracks)
        with scratch_folder() as scratch:
            works = []
            for copies in (1, 10):
                data, found = scratch / f"data{copies}", scratch / f"results{copies}"
                for number, (video, [(rows, _)]) in enumerate(list(zip(split.videos, runs, strict=True)) * copies):
                    truth = "groundtruth_rect.txt" if benchmark == "otb100" else "groundtruth.txt"
                    write_file(data / f"v{number}" / truth, video.truth.text())
                    if benchmark == "vot2018":
                        write_file(data / f"v{number}" / "sequence", "width={}\nheight={}".format(*image_size(video)))
                    write_file(found / f"v{number}.txt", rows.text())
                works.append(partial(gpueval.score, found, benchmark, root=data, device=bench.device))
            bench.scaling(f"{benchmark.upper()} from files", *works)


def _copies(scratch: Path, count: int, frames: int) -> Path:
    """Crossing's first frames as several sequences, each with image paths of its own."""
    crossing = case_folder("tracking") / "otb-frames" / "OTB100" / "Crossing"
    truth = (crossing / "groundtruth_rect.txt").read_text().splitlines()[:frames]
    root = scratch / f"{count}x{frames}"
    for number in range(count):
        (root / f"copy{number}").mkdir(parents=True)
        (root / f"copy{number}" / "groundtruth_rect.txt").write_text("\n".join(truth))
        (root / f"copy{number}" / "img").symlink_to(crossing / "img")
    return root


def lockstep(bench: Bench) -> None:
    slots, frames = (32, 120) if bench.on_gpu else (4, 6)
    torch.manual_seed(0)
    network = gpueval.load_model("siamrpn", config=case_folder("models") / "siamrpn-alexnet.yaml").to(bench.device)
    with scratch_folder() as scratch:
        settings = {"root": _copies(scratch, slots, frames), "device": bench.device, "progress": False}
        together, alone = bench.time(
            {
                "together": lambda: gpueval.evaluate(network, "otb100", batch_size=slots, **settings),
                "alone": lambda: gpueval.evaluate(network, "otb100", batch_size=1, crops="opencv", **settings),
            }
        ).values()
    ours, theirs = (f"{slots * frames / timing.seconds:,.1f} frames/s" for timing in (together, alone))
    work, ratio = f"SiamRPN in lockstep, {slots} slots", alone.seconds / together.seconds
    bench.add(work, ours, "one at a time", theirs, ratio, "times as fast", 8 if bench.on_gpu else None, least=True)


def memory(bench: Bench) -> None:
    class Still:
        def start(self, slots: list[int], frames: list[torch.Tensor], boxes: torch.Tensor) -> None:
            self.boxes = boxes

        def step(self, slots: list[int], frames: list[torch.Tensor]) -> torch.Tensor:
            return self.boxes

    def peak(root: Path) -> int:
        settings = {"root": root, "device": bench.device, "batch_size": 16, "progress": False}
        return bench.peak_bytes(lambda: gpueval.evaluate(Still(), "otb100", **settings))

    with scratch_folder() as scratch:
        _, less, more = (peak(_copies(scratch, 16, frames)) for frames in (2, 12, 120))  # the first warms up
    sizes = [f"{size / 1e6:,.0f} MB" for size in (more, less)]
    bench.add("Lockstep, 120 frames", sizes[0], "12 frames", sizes[1], more / less, "times the memory", 2)


MEASUREMENTS = (otb, vot, checks, scaling, lockstep, memory)
