"""SSD's decoding and NMS for 32 images, 8,732 priors and 21 classes. The head outputs are synthetic and seeded, with
about 900 candidates an image. Both peers use torchvision's compiled NMS, and all agree on the boxes that survive.
"""

import torch
import torchvision
from torch import Tensor

from benchmarks.harness import Bench
from gpueval import ops


def head_outputs(images: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    loc, logits = (torch.randn(images, 8732, width, generator=generator) for width in (4, 21))
    logits[..., 0] += 8.2
    return loc.to(device), logits.softmax(2).to(device), ops.ssd_priors(device=device)


def _decoded(loc: Tensor, priors: Tensor) -> Tensor:
    size = priors[:, 2:] * (loc[:, 2:] * 0.2).exp()
    low = priors[:, :2] + loc[:, :2] * 0.1 * priors[:, 2:] - size / 2
    return torch.cat([low, low + size], 1)


def detect(bench: Bench) -> None:
    loc, scores, priors = head_outputs(32, bench.device)

    def by_image() -> list[int]:
        survivors = []
        for offsets, own in zip(loc, scores[..., 1:], strict=True):
            best, rows = own.T.topk(200)
            labels, places = (best > 0.01).nonzero().T
            boxes = _decoded(offsets, priors)[rows[labels, places]]
            survivors.append(len(torchvision.ops.batched_nms(boxes, best[labels, places], labels, 0.45)))
        return survivors

    def by_class() -> list[int]:
        survivors = []
        for offsets, own in zip(loc, scores, strict=True):
            boxes, count = _decoded(offsets, priors), 0
            for column in own.T[1:]:
                rows = (column > 0.01).nonzero().flatten()
                rows = rows[column[rows].argsort(descending=True)[:200]]
                count += len(torchvision.ops.nms(boxes[rows], column[rows], 0.45))
            survivors.append(count)
        return survivors

    def ours() -> Tensor:
        return (ops.ssd_detect(loc, scores, priors)[..., 0] > 0).sum((1, 2))

    timings = bench.time({"ours": ours, "`batched_nms` image by image": by_image, "a loop over classes": by_class}, 0)
    own = timings.pop("ours")
    for (name, timing), aim in zip(timings.items(), (10, 100), strict=True):
        bench.speedup("`ssd_detect`", own, name, timing, aim if bench.on_gpu else None)


MEASUREMENTS = (detect,)
