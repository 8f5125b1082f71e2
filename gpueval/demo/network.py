"""The demo's detector. `examples/train_demo.py` trains it."""

from pathlib import Path

from torch import Tensor, nn

from gpueval.demo.drawings import SHAPES
from gpueval.networks.ssd import head_rows
from gpueval.ops.decoding import ssd_priors

CHECKPOINT = Path(__file__).with_name("tiny_ssd.pt")


def _stage(before: int, after: int, convolutions: int) -> nn.Sequential:
    layers = nn.Sequential()
    for index in range(convolutions):
        convolution = nn.Conv2d(after if index else before, after, 3, stride=1 if index else 2, padding=1, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])
    return layers


class TinySSD(nn.Module):
    """SSD's inputs and outputs at a small size: two feature maps and 360 priors."""

    size = 96
    priors: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_stage(3, 16, 1), _stage(16, 24, 2), _stage(24, 40, 2))
        self.coarse = _stage(40, 48, 2)
        self.loc = nn.ModuleList(nn.Conv2d(channels, 2 * 4, 3, padding=1) for channels in (40, 48))
        self.conf = nn.ModuleList(nn.Conv2d(channels, 2 * (len(SHAPES) + 1), 3, padding=1) for channels in (40, 48))
        priors = ssd_priors(image_size=self.size, maps=(12, 6), steps=(8, 16), sizes=(15, 31, 58), ratios=((), ()))
        self.register_buffer("priors", priors, persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.fine(images)
        maps = (fine, self.coarse(fine))
        return head_rows(self.loc, maps, 4), head_rows(self.conf, maps, len(SHAPES) + 1), self.priors
