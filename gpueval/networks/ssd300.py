"""SSD300 on VGG-16, with the parameter names of ssd.pytorch's checkpoints."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gpueval.ops.decoding import ssd_priors

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions
_EXTRAS = ((1024, 256, 512, 2), (512, 128, 256, 2), (256, 128, 256, 1), (256, 128, 256, 1))  # in, middle, out, stride
_HEADS = ((512, 4), (1024, 6), (512, 6), (256, 6), (256, 4), (256, 4))  # channels, priors for each cell
_FIRST_HEAD_AT = 23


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

    def __init__(self, num_classes: int = 21) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.vgg = _vgg()
        self.L2Norm = _ScaledNorm(512)
        self.extras = nn.ModuleList()
        for before, middle, after, stride in _EXTRAS:
            self.extras.extend([nn.Conv2d(before, middle, 1), nn.Conv2d(middle, after, 3, stride, padding=stride - 1)])
        self.loc = nn.ModuleList(nn.Conv2d(channels, n * 4, 3, padding=1) for channels, n in _HEADS)
        self.conf = nn.ModuleList(nn.Conv2d(channels, n * num_classes, 3, padding=1) for channels, n in _HEADS)
        # No buffer: `.half()` must not round the priors, and checkpoints do not hold them.
        self.priors = ssd_priors(num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.vgg[:_FIRST_HEAD_AT](images)
        maps = [self.L2Norm(features), self.vgg[_FIRST_HEAD_AT:](features)]
        for squeeze, expand in zip(self.extras[::2], self.extras[1::2], strict=True):
            maps.append(expand(squeeze(maps[-1]).relu_()).relu_())
        self.priors = self.priors.to(images.device)
        return head_rows(self.loc, maps, 4), head_rows(self.conf, maps, self.num_classes), self.priors
