"""Train the demo's detector on fresh drawings: `python examples/train_demo.py`. A few minutes on a CPU."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpueval.demo.drawings import draw
from gpueval.demo.network import CHECKPOINT, TinySSD
from gpueval.ops import box_iou

STEPS, BATCH_SIZE = 2000, 32
SEED = 1  # the demo draws its test set from seed 0
MEANS_RGB = torch.tensor([123.0, 117.0, 104.0])


def sample(random: np.random.Generator, priors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A preprocessed drawing, with the class and the offsets that each prior should predict."""
    image, shapes = draw(random)
    pixels = torch.from_numpy(cv2.resize(image, (TinySSD.size, TinySSD.size))) - MEANS_RGB
    boxes = torch.tensor([shape.box for shape in shapes]) / torch.tensor(image.shape[1::-1] * 2)
    centres, sizes = priors[:, :2], priors[:, 2:]
    overlaps = box_iou(boxes, torch.cat([centres - sizes / 2, centres + sizes / 2], 1))
    overlaps[range(len(boxes)), overlaps.argmax(1)] = 1  # every shape gets at least its best prior
    best, owner = overlaps.max(0)
    labels = torch.tensor([shape.label + 1 for shape in shapes])[owner] * (best >= 0.45)
    low, high = boxes[owner, :2], boxes[owner, 2:]
    offsets = torch.cat([((low + high) / 2 - centres) / sizes / 0.1, ((high - low) / sizes).log() / 0.2], 1)
    return pixels.permute(2, 0, 1), labels, offsets


def multibox_loss(loc: Tensor, conf: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
    """Box and class loss on the matched priors, and on three times as many of the worst others."""
    matched = labels > 0
    class_loss = functional.cross_entropy(conf.transpose(1, 2), labels, reduction="none")
    hardest = class_loss[~matched].topk(3 * int(matched.sum())).values
    box_loss = functional.smooth_l1_loss(loc[matched], offsets[matched], reduction="sum")
    return (box_loss + class_loss[matched].sum() + hardest.sum()) / matched.sum()


def main() -> None:
    torch.manual_seed(SEED)
    random, model = np.random.default_rng(SEED), TinySSD()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=6e-3, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        samples = [sample(random, model.priors) for _ in range(BATCH_SIZE)]
        images, labels, offsets = (torch.stack(column) for column in zip(*samples, strict=True))
        loc, conf, _ = model(images)
        loss = multibox_loss(loc, conf, labels, offsets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    torch.save(model.state_dict(), CHECKPOINT)


if __name__ == "__main__":
    main()
