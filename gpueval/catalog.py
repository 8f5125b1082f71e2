"""The benchmarks by name, and plug-ins. Nothing here imports torch, so that `--help` stays quick."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from gpueval.datasets.options import (
    AnchorFormat,
    CocoFormat,
    CustomFormat,
    DotaFormat,
    Got10kFormat,
    KittiFormat,
    LongTermFormat,
    LvisFormat,
    NfsFormat,
    OnePassFormat,
    OtbFormat,
    PoseTrackFormat,
    TrackingNetFormat,
    VocFormat,
    VotFormat,
    YoloFormat,
)
from gpueval.errors import OptionError, listing, require_choice
from gpueval.options import FUNCTION, Option, Options
from gpueval.report import ANALYSES
from gpueval.tasks.detection.options import BoxDetection, Detection, OrientedDetection, UprightDetection
from gpueval.tasks.detection.rules import CocoKeypointRules, CocoRules, DotaRules, LvisRules, VocRules, YoloRules
from gpueval.tasks.detection3d.options import Detection3d, KittiRules
from gpueval.tasks.pose.options import Keypoints, Pose, PoseTrackRules
from gpueval.tasks.tracking.options import (
    AnchorRules,
    Got10kRules,
    LasotRules,
    LongTermRules,
    NfsRules,
    OtbRules,
    Tracking,
    TrackingNetRules,
    VotRules,
)


@dataclass(frozen=True)
class Benchmark:
    """What a model takes and gives, a file format, and scoring rules. Each carries its options."""

    name: str
    summary: str
    task: Options
    dataset: Options
    protocol: Options

    @property
    def parts(self) -> tuple[Options, ...]:
        return self.protocol, self.dataset, self.task

    def options(self, with_model: bool) -> dict[str, Option]:
        declared = (pair for part in self.parts for pair in part.declared().items())
        return {name: own for name, own in declared if with_model or not own.with_model}

    def configured(self, given: Mapping[str, object], valid: Collection[str]) -> "Benchmark":
        """With the user's options, which must be among the `valid` keywords of the call."""
        for name in given:
            if name not in valid:
                guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, valid, 1))
                raise OptionError(f"Unknown option {name!r} for {self.name}.{guess} Valid: {listing(valid, 100)}.")
        protocol, dataset, task = (part.given(given) for part in self.parts)
        return Benchmark(self.name, self.summary, task, dataset, protocol)

    def values(self, with_model: bool) -> dict[str, object]:
        """Of the options that a result depends on."""
        recorded = {name for name, own in self.options(with_model).items() if own.recorded}
        return {name: getattr(part, name) for part in self.parts for name in part.declared() if name in recorded}


def _built_in() -> Iterator[Benchmark]:
    yield Benchmark("coco", "COCO detection, box AP", BoxDetection(), CocoFormat(), CocoRules(kind="bbox"))
    yield Benchmark("coco-keypoints", "COCO keypoints, OKS AP", Keypoints(), CocoFormat(), CocoKeypointRules())
    yield Benchmark("coco-segm", "COCO instances, mask AP", Detection(), CocoFormat(), CocoRules(kind="segm"))
    yield Benchmark("dota", "DOTA oriented boxes, 11-point mAP", OrientedDetection(), DotaFormat(), DotaRules())
    yield Benchmark("kitti", "KITTI objects: bbox, bev, 3d and aos", Detection3d(), KittiFormat(), KittiRules())
    yield Benchmark("lvis", "LVIS detection, federated box AP", BoxDetection(), LvisFormat(), LvisRules(kind="bbox"))
    yield Benchmark("lvis-segm", "LVIS instances, federated mask AP", Detection(), LvisFormat(), LvisRules(kind="segm"))
    for year, kit in (("17", False), ("18", False), ("21", True)):
        summary = f"PoseTrack{year} multi-person pose, per-joint AP and MOTA{', and HOTA' * kit}"
        yield Benchmark(f"posetrack{year}", summary, Pose(), PoseTrackFormat(year=year), PoseTrackRules(kit=kit))
    for name, title in {"otb100": "OTB-100", "otb50": "OTB-50 (TB-50)", "otb2013": "OTB-2013"}.items():
        summary = f"{title} single-object tracking, success and precision"
        yield Benchmark(name, summary, Tracking(), OtbFormat(edition=name), OtbRules())
    intervals = {"vot2016": (108, 371), "vot2017": (100, 356), "vot2018": (100, 356), "vot2019": (46, 291)}
    for name, ends in intervals.items():
        summary = f"{name.upper()} tracking with restarts, EAO"
        yield Benchmark(name, summary, Tracking(), VotFormat(edition=name), VotRules(official_interval=ends))
    curves = "single-object tracking, success and precision"
    for name, summary, form, scoring in (
        ("vot2018-lt", "VOT2018 long-term tracking, F-score", LongTermFormat, LongTermRules()),
        ("vot2020", "VOT2020 tracking from anchors, with masks, EAO", AnchorFormat, AnchorRules()),
        ("lasot", f"LaSOT {curves}", OnePassFormat, LasotRules()),
        ("lasot-ext", f"LaSOT's extension, {curves}", OnePassFormat, LasotRules()),
        ("tnl2k", f"TNL2K {curves}", OnePassFormat, LasotRules()),
        ("uav123", f"UAV123 {curves}", OnePassFormat, LasotRules()),
        ("nfs", f"Need for Speed {curves}", NfsFormat, NfsRules()),
        ("got10k", "GOT-10k single-object tracking, average overlap", Got10kFormat, Got10kRules()),
        ("trackingnet", f"TrackingNet {curves}", TrackingNetFormat, TrackingNetRules()),
    ):
        yield Benchmark(name, summary, Tracking(), form(edition=name), scoring)
    for year, summary in {"2007": "2007 detection, 11-point mAP", "2012": "2010-2012 detection, area mAP"}.items():
        rules = VocRules(eleven_point=year == "2007")
        yield Benchmark(f"voc{year[2:]}", f"Pascal VOC {summary}", BoxDetection(), VocFormat(year=year), rules)
    yield Benchmark(
        "yolo", "Your data.yaml in Ultralytics' layout, box AP", UprightDetection(), YoloFormat(), YoloRules()
    )


_BENCHMARKS = {benchmark.name: benchmark for benchmark in _built_in()}
BUILT_IN = tuple(_BENCHMARKS)
_PLUG_INS = "gpueval.benchmarks"

ANALYSES.update(
    coco="gpueval.tasks.detection.diagnosis.coco:CocoAnalysis",
    dota="gpueval.tasks.detection.diagnosis.dota:DotaAnalysis",
    kitti="gpueval.tasks.detection3d.diagnosis.kitti:KittiAnalysis",
    lvis="gpueval.tasks.detection.diagnosis.lvis:LvisAnalysis",
    otb="gpueval.tasks.tracking.diagnosis.otb:OtbAnalysis",
    posetrack="gpueval.tasks.pose.diagnosis.posetrack:PoseTrackAnalysis",
    ultralytics="gpueval.tasks.detection.diagnosis.ultralytics:UltralyticsAnalysis",
    voc="gpueval.tasks.detection.diagnosis.voc:VocAnalysis",
    vot="gpueval.tasks.tracking.diagnosis.vot:VotAnalysis",
    lasot="gpueval.tasks.tracking.diagnosis.one_pass:OnePassAnalysis",
    got10k="gpueval.tasks.tracking.diagnosis.one_pass:Got10kAnalysis",
    longterm="gpueval.tasks.tracking.diagnosis.later_vot:LongTermAnalysis",
    vot2020="gpueval.tasks.tracking.diagnosis.later_vot:AnchorAnalysis",
)


def register(
    name: str, read: Callable[[Path, str], Iterable[Mapping[str, Any]]], *, protocol: str, summary: str = ""
) -> None:
    """Add a detection benchmark in a file format of your own. Registering a name again replaces it.

    Args:
        name: what `evaluate`, `score` and the command line will call it.
        read: takes `root` and `split` ("val" by default), and gives one dict for each image: `image_id`, `boxes` as
            0-based x1, y1, x2, y2, their `labels` as class names, and for running a model the path `image`.
            `difficult` (VOC), and `iscrowd` and `area` (COCO), are optional.
        protocol: whose rules, options and result files apply: "voc07", "voc12" or "coco".
        summary: a line for `gpueval list`.
    """
    require_choice("protocol", protocol, ("voc07", "voc12", "coco"))
    FUNCTION.check("read", read)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name.lower() in BUILT_IN:
        raise OptionError(f"Cannot register {name!r}. Choose a name of letters, digits and -, unlike any built-in one.")
    name, summary = name.lower(), summary or f"Detection under the rules of {protocol}"
    _BENCHMARKS[name] = replace(_BENCHMARKS[protocol], name=name, summary=summary, dataset=CustomFormat(read=read))


def benchmark_names() -> list[str]:
    return list(dict.fromkeys([*_BENCHMARKS, *(entry.name.lower() for entry in entry_points(group=_PLUG_INS))]))


def find_benchmark(name: str) -> Benchmark:
    """A plug-in is imported only when it is asked for, so a broken one stops no other benchmark."""
    key = name.lower() if isinstance(name, str) else ""
    if key not in _BENCHMARKS:
        require_choice("benchmark", key or name, benchmark_names())
        entry = next(entry for entry in entry_points(group=_PLUG_INS) if entry.name.lower() == key)
        try:
            entry.load()
        except Exception as error:  # someone else's code
            raise OptionError(f"The plug-in {entry.value} cannot be loaded: {type(error).__name__}: {error}") from error
        if key not in _BENCHMARKS:
            raise OptionError(f"Importing the plug-in {entry.value} must call gpueval.register({key!r}, ...).")
    return _BENCHMARKS[key]


def known_benchmarks() -> list[Benchmark]:
    """The built-in ones, and the plug-ins loaded so far."""
    return list(_BENCHMARKS.values())
