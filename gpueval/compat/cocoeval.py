"""pycocotools' `COCOeval`."""

import copy
import datetime
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from gpueval.datasets.coco.split import CocoSplit
from gpueval.datasets.options import CocoFormat
from gpueval.datasets.predictions import send
from gpueval.default_device import shielded
from gpueval.engine.devices import scoring_device
from gpueval.errors import GpuevalError, GpuevalWarning, OptionError, listing, require_choice
from gpueval.limits import require_frame_sizes
from gpueval.ops.backend import scoring_backend
from gpueval.ops.masks import paired_iou
from gpueval.options import Settings
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS, CocoResults, CocoTruth, Id
from gpueval.structures.scores import Departure
from gpueval.structures.tables import AnyTable
from gpueval.tasks.detection.protocols.coco.arrays import Arrays, accumulate
from gpueval.tasks.detection.protocols.coco.matching import SIZE_RANGES
from gpueval.tasks.detection.protocols.coco.scoring import HIGHEST_THRESHOLD, CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import RECALL_LEVELS, CocoSettings, metrics_of, summary_line
from gpueval.tasks.detection.rules import CocoKeypointRules, CocoRules

KINDS = (BOXES, MASKS, KEYPOINTS)


class Unsupported(GpuevalError, AttributeError):
    """A part of the original that its stand-in lacks."""


class StandIn:
    """Refuses to read, set or override the original's `_LACKING` members, where doing so would have no effect."""

    _LACKING: ClassVar[tuple[str, ...]]
    _REASON: ClassVar[str]

    def __init_subclass__(cls) -> None:
        for name in cls._LACKING:
            if hasattr(cls, name):
                raise cls._lacks(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._LACKING:
            raise self._lacks(name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        raise self._lacks(name) if name in self._LACKING else AttributeError(f"{type(self).__name__} has no {name}")

    @classmethod
    def _lacks(cls, name: str) -> Unsupported:
        return Unsupported(f"gpueval.compat has no {name}: {cls._REASON}. Keep the original class where you need it.")


def usual_rules(kind: str) -> CocoRules:
    require_choice("iouType", kind, KINDS)
    return CocoKeypointRules() if kind == KEYPOINTS else CocoRules(kind=kind)


class Params:
    """pycocotools' parameters, with its defaults. Scripts pickle them within `eval`, so this name must stay."""

    def __init__(self, iouType: str = "segm") -> None:
        usual, sizes = CocoSettings.of(usual_rules(iouType)), dict(SIZE_RANGES)
        if iouType == KEYPOINTS:
            self.kpt_oks_sigmas: Any = np.array(usual.sigmas)
            del sizes["small"]
        self.imgIds: Any = []
        self.catIds: Any = []
        self.iouThrs: Any = np.array(usual.iou_thresholds)
        self.recThrs: Any = RECALL_LEVELS.copy()
        self.maxDets: Any = list(usual.max_detections)
        self.areaRng: Any = list(map(list, sizes.values()))
        self.areaRngLbl: Any = list(sizes)
        self.useCats: Any = 1
        self.useSegm: Any = None
        self.iouType = iouType


class COCOeval(StandIn):
    """pycocotools' class of this name, on gpueval's matcher.

    >>> evaluation = COCOeval(truth, truth.loadRes("results.json"), "bbox")
    >>> evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
    """

    _LACKING = ("evalImgs", "ious", "computeIoU", "computeOks", "evaluateImg", "_prepare", "_gts", "_dts")
    _REASON = "its COCOeval matches all images at once, with no step or record for each"

    def __init__(self, cocoGt: Any = None, cocoDt: Any = None, iouType: str = "segm") -> None:
        self.cocoGt, self.cocoDt, self.params = cocoGt, cocoDt, Params(iouType)
        self.eval: dict[str, Any] = {}
        self.stats: Any = []
        self._evaluated: tuple[Params, Arrays] | None = None
        if cocoGt is not None:
            self.params.imgIds, self.params.catIds = sorted(cocoGt.imgs), sorted(cocoGt.cats)

    @shielded()
    def evaluate(self) -> None:
        """Match the detections under the current `params`."""
        p, self.eval, self._evaluated = self.params, {}, None
        _clean(p)
        truth, results = self._tables()
        require_frame_sizes(results.rows.frame, truth.rows.frame, truth.ids)
        device, notes = scoring_device(None, len(results))
        warn(notes)
        backend = scoring_backend("auto", device, len(results))
        detections = _chosen(results.rows.to(device), truth.ids, results.category_ids, p)
        objects = _chosen(truth.rows.to(device), truth.ids, truth.category_ids, p)

        thresholds, places = np.unique(np.array(p.iouThrs, np.float64), return_inverse=True)
        settings = CocoSettings(p.iouType, tuple(thresholds), tuple(map(int, p.maxDets)), sigmas_of(p))
        masks = None
        if results.masks is not None and truth.masks is not None:
            crowd = objects.crowd.new_zeros(len(truth.masks)).index_copy_(0, objects.shape, objects.crowd)
            least = min(float(thresholds[0]), HIGHEST_THRESHOLD)
            masks = partial(
                paired_iou, results.masks.to(device), truth.masks.to(device), crowd, least=least, backend=backend
            )
        scorer = CocoScorer(settings, list(map(str, p.catIds if p.useCats else [-1])), len(truth.ids), masks)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            arrays = accumulate(scorer, detections, objects, np.array(p.areaRng), np.array(p.recThrs), backend)
        self._evaluated = copy.deepcopy(p), Arrays(*(own[places] for own in arrays))

    def accumulate(self, p: Params | None = None) -> None:
        """Fill `eval` with `precision`, `recall` and `scores`."""
        if self._evaluated is None:
            raise OptionError("Call evaluate() before accumulate().")
        p, (used, arrays) = p or self.params, self._evaluated
        names = (name for name in vars(used) if name != "areaRngLbl")
        if changed := [name for name in names if not np.array_equal(getattr(p, name, ()), getattr(used, name))]:
            raise OptionError(f"params has other {listing(changed)} than it had in evaluate(). Call that again first.")
        if not p.useCats:
            p.catIds, used.catIds = [-1], [-1]
        now = datetime.datetime.now().isoformat(" ", "seconds")
        self.eval = {"params": p, "counts": list(arrays.precision.shape), "date": now, **arrays._asdict()}

    def summarize(self) -> None:
        """Print pycocotools' lines, and put their numbers into `stats`."""
        if not self.eval:
            raise OptionError("Call evaluate() and accumulate() before summarize().")
        p, stats = self.params, []
        caps, usual = list(map(int, p.maxDets)), CocoSettings.of(usual_rules(p.iouType))
        three = tuple((caps + caps[-1:] * 2)[:3])
        for metric in metrics_of(replace(usual, max_detections=three if p.iouType != KEYPOINTS else (caps[-1],))):
            # pycocotools asks for its usual cap here, and where that is absent gives -1.
            if (metric.name == "AP" or p.iouType == KEYPOINTS) and usual.max_detections[-1] in caps:
                metric = metric._replace(cap=usual.max_detections[-1])
            values = self.eval["precision" if metric.name.startswith("AP") else "recall"][..., caps.index(metric.cap)]
            if metric.threshold is not None:
                values = values[abs(np.array(p.iouThrs, np.float64) - metric.threshold) < 1e-7]
            values = values[..., [place for place, name in enumerate(p.areaRngLbl) if name == metric.size]]
            stats.append(values[values > -1].mean() if (values > -1).any() else -1.0)
            print(summary_line(metric, p.iouThrs, stats[-1]))
        self.stats = np.array(stats)

    def _tables(self) -> tuple[CocoTruth, CocoResults]:
        """Of the chosen images and categories alone, so that a loop over those stays quick."""
        if self.cocoGt is None or self.cocoDt is None:
            raise OptionError("COCOeval needs cocoGt and cocoDt: a COCO object, and what its loadRes returns.")
        p, wanted = self.params, set(self.params.catIds)

        def records(coco: Any) -> list[Mapping[str, Any]]:
            if not hasattr(coco, "imgToAnns"):
                raise OptionError(f"COCOeval takes COCO objects, as loadRes returns one, not a {type(coco).__name__}.")
            return [own for image in p.imgIds for own in coco.imgToAnns.get(image, ()) if own["category_id"] in wanted]

        found, content = records(self.cocoDt), {"annotations": records(self.cocoGt)}
        content["images"] = [self.cocoGt.imgs.get(image, {"id": image}) for image in p.imgIds]
        content["categories"] = [{"id": category} for category in p.catIds]
        split = open_split(content, p)
        # The NumPy boxes and areas that loadRes adds would send the reader down its slow path.
        plain = found if p.iouType == BOXES else [{**own, "area": None, "bbox": None} for own in found]
        results = split.read(plain).value
        # loadRes chose the area by what came with the results, which need not be what is scored.
        stated = torch.from_numpy(np.fromiter((own.get("area", math.nan) for own in found), np.float64, len(found)))
        rows = replace(results.rows, area=torch.where(stated.isnan(), results.rows.area, stated))
        return split.truth, replace(results, rows=rows)


def open_split(annotations: object, p: Params) -> CocoSplit:
    split = CocoSplit(CocoFormat(), Settings(root=annotations), p.iouType, len(sigmas_of(p)))
    warn(text for text in split.warnings if not isinstance(text, Departure))
    return split


def sigmas_of(p: Params) -> tuple[float, ...]:
    return tuple(np.ravel(p.kpt_oks_sigmas).tolist()) if p.iouType == KEYPOINTS else ()


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, GpuevalWarning, stacklevel=2)


def _clean(p: Params) -> None:
    """Sort the lists that pycocotools sorts, and refuse what would be ignored or misread."""
    if unknown := set(vars(p)) - set(known := vars(Params(KEYPOINTS))):
        raise OptionError(f"COCOeval reads no params.{min(unknown)}. It reads: {listing(known)}.")
    if p.useSegm is not None:
        p.iouType = MASKS if p.useSegm == 1 else BOXES
    require_choice("iouType", p.iouType, KINDS)
    images, categories = (np.ravel(list(own) if isinstance(own, set) else own).tolist() for own in (p.imgIds, p.catIds))
    p.imgIds, p.catIds = sorted(set(images)), sorted(set(categories)) if p.useCats else categories

    def require(name: str, wanted: str, fits: Any, width: int = 0) -> None:
        try:
            values = np.array(getattr(p, name, ()), np.float64)
        except (TypeError, ValueError):
            values = np.empty(0)
        if not (values.size and values.shape[1:] == (width,)[:width] and values.ndim and np.all(fits(values))):
            raise OptionError(f"params.{name} must be {wanted}, not {getattr(p, name, None)!r:.100}.")

    if not p.imgIds or not p.catIds or len(set(p.catIds)) < len(p.catIds):
        raise OptionError("params.imgIds and params.catIds must each list at least one id, and no category twice.")
    require("iouThrs", "a list of numbers from 0 to 1", lambda own: (own >= 0) & (own <= 1))
    require("recThrs", "a rising list of numbers from 0 to 1", lambda own: np.diff(np.r_[0, own, 1]) >= 0)
    require(
        "maxDets", "a list of whole numbers, 1 or more", lambda own: (own >= 1) & (own == own.round()) & (own < 2**62)
    )
    require("areaRng", "a list of pairs of a lowest and a highest area", lambda own: own[:, 0] <= own[:, 1], width=2)
    if p.iouType == KEYPOINTS:
        if not p.useCats:  # under which pycocotools matches no pose at all
            raise OptionError("params.useCats must be 1 for keypoints.")
        require("kpt_oks_sigmas", "one positive number for each keypoint", lambda own: own > 0)
    p.maxDets = sorted(p.maxDets)


def _chosen(table: AnyTable, images: Sequence[object], categories: Sequence[Id], p: Params) -> AnyTable:
    """The rows of `imgIds` and `catIds`, labelled by their place in the latter."""
    wanted, places = set(p.imgIds), {name: place for place, name in enumerate(p.catIds)}
    is_wanted, place_of = (
        send(torch.from_numpy(np.array(own)), table.device)
        for own in ([name in wanted for name in images], [places.get(name, -1) for name in categories])
    )
    label = place_of[table.columns()["label"]]
    rows = (is_wanted[table.frame] & (label >= 0)).nonzero().squeeze(1)
    if not p.useCats:  # pycocotools joins an image's rows category by category, which decides ties
        rows, label = rows[label[rows].argsort(stable=True)], torch.zeros_like(label)
    return type(table)(**table.columns() | {"label": label}).take(rows)
