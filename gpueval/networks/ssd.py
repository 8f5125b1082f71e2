"""SSD300 and SSD512 on VGG-16, with the parameter names of ssd.pytorch's checkpoints."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gpueval.ops.decoding import ssd_priors

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions
_FIRST_HEAD_AT = 23
_VOC_512 = (35.84, 76.8, 153.6, 230.4, 307.2, 384.0, 460.8, 537.6)  # the priors' sizes in pixels
_OTHER_512 = (20.48, 51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72)


class _ScaledNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), 20.0))

    def forward(self, features: Tensor) -> Tensor:
        # In float32: the sum of squares overflows in half precision.
        length = features.float().square().sum(1, keepdim=True).sqrt() + 1e-10
        return (features / length * self.weight[:, None, None]).to(features.dtype)


def _vgg() -> nn.Sequential:
    layers: list[nn.Module] = []
    before = 3
    for stage, (channels, convolutions) in enumerate(_STAGES):
        for _ in range(convolutions):
            layers += [nn.Conv2d(before, channels, 3, padding=1), nn.ReLU(inplace=True)]
            before = channels
        layers.append(nn.MaxPool2d(2, ceil_mode=stage == 2) if stage < 4 else nn.MaxPool2d(3, stride=1, padding=1))
    layers += [nn.Conv2d(512, 1024, 3, padding=6, dilation=6), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(1024, 1024, 1), nn.ReLU(inplace=True))


def head_rows(heads: Iterable[nn.Module], maps: Iterable[Tensor], width: int) -> Tensor:
    """Apply each head to its map, and join the outputs as [B, priors, width]."""
    parts = [head(features).permute(0, 2, 3, 1).flatten(1) for head, features in zip(heads, maps, strict=True)]
    rows: Tensor = torch.cat(parts, 1).unflatten(1, (-1, width))
    return rows


class SSD300(nn.Module):
    """Takes [B, 3, 300, 300] RGB less the channel means. Returns offsets, class logits and priors."""

    size = 300
    # Of each added stage: the middle and the last channel count, and its second convolution's side, stride and padding.
    _extras: tuple[tuple[int, ...], ...] = ((256, 512, 3, 2, 1), (128, 256, 3, 2, 1), *[(128, 256, 3, 1, 0)] * 2)
    _cell_priors: tuple[int, ...] = (4, 6, 6, 6, 4, 4)

    def __init__(self, num_classes: int = 21) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.vgg = _vgg()
        self.L2Norm = _ScaledNorm(512)
        self.extras, channels = nn.ModuleList(), [512, 1024]
        for middle, after, side, stride, padding in self._extras:
            self.extras.extend([nn.Conv2d(channels[-1], middle, 1), nn.Conv2d(middle, after, side, stride, padding)])
            channels.append(after)
        heads = list(zip(channels, self._cell_priors, strict=True))
        self.loc = nn.ModuleList(nn.Conv2d(before, n * 4, 3, padding=1) for before, n in heads)
        self.conf = nn.ModuleList(nn.Conv2d(before, n * num_classes, 3, padding=1) for before, n in heads)
        # No buffer: `.half()` must not round the priors, and checkpoints do not hold them.
        self.priors = self._priors()

    def _priors(self) -> Tensor:
        return ssd_priors(self.num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.vgg[:_FIRST_HEAD_AT](images)
        maps = [self.L2Norm(features), self.vgg[_FIRST_HEAD_AT:](features)]
        for squeeze, expand in zip(self.extras[::2], self.extras[1::2], strict=True):
            maps.append(expand(squeeze(maps[-1]).relu_()).relu_())
        self.priors = self.priors.to(images.device)
        return head_rows(self.loc, maps, 4), head_rows(self.conf, maps, self.num_classes), self.priors


class SSD512(SSD300):
    """The same for [B, 3, 512, 512], with a seventh map."""

    size = 512
    _extras = ((256, 512, 3, 2, 1), *[(128, 256, 3, 2, 1)] * 3, (128, 256, 4, 1, 1))
    _cell_priors = (4, 6, 6, 6, 6, 4, 4)

    def _priors(self) -> Tensor:
        steps = [8 << level for level in range(7)]
        return ssd_priors(
            image_size=self.size,
            maps=[self.size // step for step in steps],
            steps=steps,
            sizes=_VOC_512 if self.num_classes == 21 else _OTHER_512,
            ratios=[(2,) if count == 4 else (2, 3) for count in self._cell_priors],
        )
