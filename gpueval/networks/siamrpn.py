"""SiamRPN and SiamRPN++, with the parameter names of pysot's checkpoints."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from gpueval.errors import OptionError, require_choice
from gpueval.networks.pysot_config import TRACKER_CONFIG, Part, PysotConfig

Features = list[Tensor]  # one map for each level that the head reads
_Builders = Mapping[str, Callable[..., nn.Module]]


def _normed(inputs: int, outputs: int, kernel: int, bias: bool = False, **geometry: int) -> list[nn.Module]:
    settings: dict[str, Any] = geometry
    return [nn.Conv2d(inputs, outputs, kernel, bias=bias, **settings), nn.BatchNorm2d(outputs)]


def _alexnet_stages(width_mult: float) -> list[list[nn.Module]]:
    a, b, c, d, e = (int(width * width_mult) for width in (96, 256, 384, 384, 256))
    return [
        [*_normed(3, a, 11, True, stride=2), nn.MaxPool2d(3, 2), nn.ReLU(True)],
        [*_normed(a, b, 5, True), nn.MaxPool2d(3, 2), nn.ReLU(True)],
        [*_normed(b, c, 3, True), nn.ReLU(True)],
        [*_normed(c, d, 3, True), nn.ReLU(True)],
        _normed(d, e, 3, True),
    ]


def _named(prefix: str, modules: Sequence[nn.Module], first: int) -> dict[str, nn.Module]:
    return {f"{prefix}{number}": module for number, module in enumerate(modules, first)}


class _Chain(nn.ModuleDict):
    def forward(self, images: Tensor) -> Features:
        for stage in self.values():
            images = stage(images)
        return [images]


def _legacy_alexnet(width_mult: float = 1) -> nn.Module:
    return _Chain({"features": nn.Sequential(*chain.from_iterable(_alexnet_stages(width_mult)))})


def _alexnet(width_mult: float = 1) -> nn.Module:
    return _Chain(_named("layer", [nn.Sequential(*stage) for stage in _alexnet_stages(width_mult)], 1))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, shortcut_kernel: int | None, **geometry: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(inputs, width, 1)
        self.conv2, self.bn2 = _normed(width, width, 3, False, **geometry)
        self.conv3, self.bn3 = _normed(width, 4 * width, 1)
        self.downsample = nn.Sequential()
        if shortcut_kernel is not None:
            self.downsample.extend(
                _normed(inputs, 4 * width, shortcut_kernel, False, **(geometry if shortcut_kernel > 1 else {}))
            )

    def forward(self, features: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(features)).relu_()
        branch = self.bn2(self.conv2(branch)).relu_()
        return torch.relu_(self.bn3(self.conv3(branch)) + self.downsample(features))


class _ResNet50(nn.Module):
    """With stride 8: the last two stages are dilated, and neither strided convolution is padded."""

    def __init__(self, used_layers: Sequence[int] = (2, 3, 4)) -> None:
        super().__init__()
        if not used_layers or not set(used_layers) <= {1, 2, 3, 4}:
            raise ValueError("used_layers must be among 1, 2, 3 and 4")
        self.used_layers, self.depth = list(used_layers), max(2, *used_layers)
        self.conv1, self.bn1 = _normed(3, 64, 7, stride=2)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        stages = [  # inputs, width, blocks, the first block's geometry, the other blocks' dilation
            (64, 64, 3, {"padding": 1}, 1),
            (256, 128, 4, {"stride": 2}, 1),
            (512, 256, 6, {"padding": 1}, 2),
            (1024, 512, 3, {"padding": 2, "dilation": 2}, 4),
        ]
        for number, (inputs, width, blocks, first, dilation) in enumerate(stages[: self.depth], 1):
            rest = (_Bottleneck(4 * width, width, None, padding=dilation, dilation=dilation) for _ in range(1, blocks))
            opening = _Bottleneck(inputs, width, 3 if number > 1 else 1, **first)
            self.add_module(f"layer{number}", nn.Sequential(opening, *rest))

    def forward(self, images: Tensor) -> Features:
        levels = [self.maxpool(self.bn1(self.conv1(images)).relu_())]
        for number in range(1, self.depth + 1):
            levels.append(self.get_submodule(f"layer{number}")(levels[-1]))
        return [levels[number] for number in self.used_layers]


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int, dilation: int) -> None:
        super().__init__()
        width, padding = inputs * expansion, dilation if stride == 1 else 0
        depthwise = _normed(width, width, 3, False, stride=stride, padding=padding, dilation=dilation, groups=width)
        self.conv = nn.Sequential(
            *_normed(inputs, width, 1), nn.ReLU6(True), *depthwise, nn.ReLU6(True), *_normed(width, outputs, 1)
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        branch: Tensor = self.conv(features)
        return branch + features if self.has_shortcut else branch


class _MobileNetV2(nn.ModuleDict):
    """With stride 8, like the ResNet. Checkpoints hold all eight stages, whichever are used."""

    def __init__(self, width_mult: float = 1, used_layers: Sequence[int] = (3, 5, 7)) -> None:
        if not used_layers or not set(used_layers) <= set(range(8)):
            raise ValueError("used_layers must be among 0 to 7")
        widths = [int(width * width_mult) for width in (32, 16, 24, 32, 64, 96, 160, 320)]
        strides, dilations = (1, 2, 2, 1, 1, 1, 1), ([1], [1, 1], [1, 1, 1], [1, 2, 2, 2], [2, 2, 2], [2, 4, 4], [4])
        stages = [nn.Sequential(*_normed(3, widths[0], 3, stride=2), nn.ReLU6(True))]
        for number, (stride, (first, *rest)) in enumerate(zip(strides, dilations, strict=True)):
            inputs, width = widths[number : number + 2]
            opening = _InvertedResidual(inputs, width, 6 if number else 1, stride, first)
            stages.append(nn.Sequential(opening, *(_InvertedResidual(width, width, 6, 1, own) for own in rest)))
        super().__init__(_named("layer", stages, 0))
        self.used_layers = list(used_layers)

    def forward(self, images: Tensor) -> Features:
        levels = [images]
        for stage in islice(self.values(), max(self.used_layers) + 1):
            levels.append(stage(levels[-1]))
        return [levels[number + 1] for number in self.used_layers]


class _Narrowing(nn.Module):
    def __init__(self, inputs: int, outputs: int, centre: int) -> None:
        super().__init__()
        self.downsample, self.centre = nn.Sequential(*_normed(inputs, outputs, 1)), centre

    def forward(self, features: Tensor) -> Tensor:
        narrowed: Tensor = self.downsample(features)
        if narrowed.shape[3] >= 20:
            return narrowed
        first = (narrowed.shape[3] - self.centre) // 2  # a map this small is a template's
        return narrowed[:, :, first : first + self.centre, first : first + self.centre]


class _Neck(nn.ModuleDict):
    def __init__(self, in_channels: Sequence[int], out_channels: Sequence[int], center_size: int = 7) -> None:
        levels = [_Narrowing(*widths, center_size) for widths in zip(in_channels, out_channels, strict=True)]
        super().__init__(_named("downsample", levels, 2) if len(levels) > 1 else {"downsample": levels[0]})

    def forward(self, features: Features) -> Features:
        return [level(own) for level, own in zip(self.values(), features, strict=True)]


class _Correlation(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.conv_kernel = nn.Sequential(*_normed(inputs, width, 3), nn.ReLU(True))
        self.conv_search = nn.Sequential(*_normed(inputs, width, 3), nn.ReLU(True))
        self.head = nn.Sequential(*_normed(width, width, 1), nn.ReLU(True), nn.Conv2d(width, outputs, 1))

    def forward(self, template: Tensor, search: Tensor) -> object:
        kernels, search = self.conv_kernel(template).flatten(0, 1), self.conv_search(search)
        # Each channel of each slot is a group of its own.
        response = nn.functional.conv2d(search.flatten(0, 1)[None], kernels[:, None], groups=len(kernels))
        return self.head(response[0].unflatten(0, search.shape[:2]))


class _Head(nn.Module):
    def __init__(self, anchor_num: int = 5, in_channels: int = 256, out_channels: int = 256) -> None:
        super().__init__()
        self.cls = _Correlation(in_channels, out_channels, 2 * anchor_num)
        self.loc = _Correlation(in_channels, out_channels, 4 * anchor_num)

    def forward(self, templates: Features, searches: Features) -> tuple[Tensor, Tensor]:
        return self.cls(templates[0], searches[0]), self.loc(templates[0], searches[0])


class _MultiHead(nn.Module):
    def __init__(self, anchor_num: int, in_channels: Sequence[int], weighted: bool = False) -> None:
        super().__init__()
        for name, head in _named("rpn", [_Head(anchor_num, width, width) for width in in_channels], 2).items():
            self.add_module(name, head)
        self.cls_weight, self.loc_weight = (
            nn.Parameter(torch.ones(len(in_channels))) if weighted else None for _ in range(2)
        )

    def forward(self, templates: Features, searches: Features) -> tuple[Tensor, Tensor]:
        levels = zip(self.children(), templates, searches, strict=True)
        cls, loc = zip(*(head([template], [search]) for head, template, search in levels), strict=True)
        return _blend(torch.stack(cls), self.cls_weight), _blend(torch.stack(loc), self.loc_weight)


def _blend(levels: Tensor, weights: Tensor | None) -> Tensor:
    return levels.mean(0) if weights is None else (levels * weights.softmax(0).view(-1, 1, 1, 1, 1)).sum(0)


_BACKBONES: _Builders = {
    "alexnetlegacy": _legacy_alexnet,
    "alexnet": _alexnet,
    "resnet50": _ResNet50,
    "mobilenetv2": _MobileNetV2,
}


class SiamRPN(nn.Module):
    """`template(crops)` and then `track(crops)`, on BGR in 0..255, with one template for each search crop."""

    def __init__(self, config: PysotConfig) -> None:
        super().__init__()
        self.backbone = _build("BACKBONE", config.backbone, _BACKBONES)
        self.neck = (
            _build("ADJUST", config.adjust, {"AdjustAllLayer": _Neck}) if config.adjust.adjust else nn.Identity()
        )
        self.rpn_head = _build("RPN", config.rpn, {"MultiRPN": _MultiHead, "DepthwiseRPN": _Head})
        setattr(self, TRACKER_CONFIG, config)

    def template(self, crops: Tensor) -> None:
        self.templates = self.neck(self.backbone(crops))

    def track(self, crops: Tensor) -> dict[str, Tensor]:
        cls, loc = self.rpn_head(self.templates, self.neck(self.backbone(crops)))
        return {"cls": cls, "loc": loc}


def _build(section: str, part: Part, builders: _Builders) -> nn.Module:
    kind = part.type or ("" if section == "BACKBONE" else next(iter(builders)))
    require_choice(f"{section}.TYPE", kind, builders)
    try:
        return builders[kind](**part.kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        takes = ", ".join(inspect.signature(builders[kind]).parameters)
        raise OptionError(
            f"Cannot build {kind} from {section}.KWARGS {part.kwargs} ({error}). It takes {takes}."
        ) from None
