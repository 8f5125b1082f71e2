"""mmpose 1.x's top-down estimators, with their own pipeline, flip test and codec."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from importlib import import_module
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpueval.datasets.images import Image
from gpueval.engine.models import input_dtype, is_a, module_of
from gpueval.errors import ModelError, OptionError
from gpueval.structures.joints import Skeleton
from gpueval.structures.scores import Floats
from gpueval.tasks.pose.adapters.base import PoseAdapter
from gpueval.tasks.pose.options import USUAL_OKS_THRESHOLD, PoseModel


def _config(module: Any, *keys: str) -> Any:
    """None where it lacks the entry. Only `init_model` leaves the config on a model."""
    return reduce(lambda entry, key: entry and entry.get(key), keys, getattr(module, "cfg", None))


def _metainfo(module: Any) -> dict[str, Any]:
    return dict(module.metainfo or getattr(module, "dataset_meta", None) or {})


def _pipeline(module: Any) -> list[Any]:
    """The config's test pipeline, or else the usual one for the head's codec."""
    if not (steps := _config(module, "test_dataloader", "dataset", "pipeline")):
        codec: Any = getattr(module.head, "decoder", None)
        if not hasattr(codec, "input_size"):
            raise ModelError("The head has no decoder to give the input size. Build the model with init_model.")
        warp = {"input_size": tuple(map(int, codec.input_size)), "use_udp": type(codec).__name__ == "UDPHeatmap"}
        steps = [{"type": "GetBBoxCenterScale"}, {"type": "TopdownAffine", **warp}, {"type": "PackPoseInputs"}]
    return list(map(import_module("mmpose.registry").TRANSFORMS.build, steps))


def _metric(module: Any) -> Mapping[str, Any]:
    """The settings of the config's CocoMetric, or of a metric derived from it."""
    listed = _config(module, "test_evaluator") or []
    metrics = [listed] if isinstance(listed, Mapping) else listed
    return next((own for own in metrics if any(name in str(own.get("type")) for name in ("Coco", "PoseTrack"))), {})


def _cut(steps: list[Any], metainfo: dict[str, Any], image: Image, boxes: Floats) -> list[Any]:
    frame = metainfo | {"img": np.ascontiguousarray(image[..., ::-1])}
    people = (frame | {"bbox": box[None], "bbox_score": np.ones(1, np.float32)} for box in boxes.astype(np.float32))
    return [reduce(lambda data, step: step(data), steps, person) for person in people]


def _in_float32(decode: Callable[[Any], object], outputs: Any) -> object:
    """The codecs are NumPy's, which has no bfloat16, and would keep pixels in float16."""
    return decode(tree_map_only(Tensor, Tensor.float, outputs))


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before, own[name] = {name: own[name]} if name in own else {}, value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


class MmposeTopDown(PoseAdapter):
    name = "mmpose"

    def __init__(self, model: Any, skeleton: Skeleton, options: PoseModel, backend: str) -> None:
        super().__init__(model, skeleton, options, backend)
        if options.decode is not None or options.heatmap_decoding is not None:
            raise OptionError("An mmpose model decodes with its own codec. Leave decode and heatmap_decoding out.")
        self.module = cast(Any, module_of(model))
        steps, metainfo, self.metric = _pipeline(self.module), _metainfo(self.module), _metric(self.module)
        if not (sizes := [step.input_size for step in steps if hasattr(step, "input_size")]):
            raise ModelError("The config's test pipeline has no step with an input_size, such as TopdownAffine.")
        self.require_crop_size(size := (int(sizes[-1][0]), int(sizes[-1][1])))
        self.padding = next((step.padding for step in steps if hasattr(step, "padding")), self.padding)
        nms, threshold = self.metric.get("nms_mode"), self.metric.get("nms_thr", USUAL_OKS_THRESHOLD)
        self.settle(
            crop_size=size,
            flip_test=self.module.test_cfg.get("flip_test", False),
            box_threshold=_config(self.module, "test_dataloader", "dataset", "filter_cfg", "bbox_score_thr"),
            oks_threshold=1.0 if nms == "none" and not options.soft_nms else threshold,
            soft_nms=nms == "soft_oks_nms",
        )
        self.settings["score_mode"] = self.metric.get("score_mode", "bbox_keypoint")
        if self.options.flip_test and "flip_indices" not in metainfo:
            metainfo["flip_indices"] = self.mirrored_joints()
        self.cut, self.dtype = partial(_cut, steps, metainfo), input_dtype(model)

    @staticmethod
    def recognises(model: Any, options: PoseModel) -> bool:
        return options.preprocess is None and is_a(model, "TopdownPoseEstimator")

    @staticmethod
    def own_joints(model: Any) -> Skeleton | None:
        module: Any = module_of(model)
        if not (names := _metainfo(module).get("keypoint_id2name")):
            return None
        return Skeleton(tuple(names[slot] for slot in module.test_cfg.get("output_keypoint_indices") or sorted(names)))

    def preprocess(self, samples: Sequence[list[Any]], spans: Sequence[slice], boxes: Tensor) -> Any:
        people = [person for sample, span in zip(samples, spans, strict=True) for person in sample[span]]
        return self.module.data_preprocessor({key: [own[key] for own in people] for key in people[0]}, False)

    def forward(self, inputs: Any, people: int) -> Any:
        head, test_cfg = self.module.head, {"flip_test": self.options.flip_test, "output_heatmaps": False}
        with (
            _replaced(self.module, "test_cfg", {**self.module.test_cfg, **test_cfg}),
            _replaced(head, "decode", partial(_in_float32, head.decode)),
        ):
            return self.model(inputs["inputs"].to(self.dtype), inputs["data_samples"], mode="predict")

    def decode(self, output: Any, boxes: Tensor) -> Tensor:
        poses = [sample.pred_instances for sample in output]
        points = np.concatenate([np.dstack([pose.keypoints[..., :2], pose.keypoint_scores]) for pose in poses])
        self.require_joints(points.shape[1])
        return torch.from_numpy(points).to(boxes.device, torch.float64)

    def scores(self, joint_scores: Tensor, box_scores: Tensor) -> Tensor:
        mode, least = self.settings["score_mode"], self.metric.get("keypoint_score_thr")
        if mode == "bbox_keypoint":
            if least is None:
                return super().scores(joint_scores, box_scores)
            return box_scores * joint_scores.masked_fill(joint_scores <= least, torch.nan).nanmean(1).nan_to_num()
        mean, highest = joint_scores.nanmean(1), joint_scores.nan_to_num(-torch.inf).amax(1)
        return {"bbox": box_scores, "keypoint": mean, "bbox_rle": box_scores + mean + highest}[mode]
