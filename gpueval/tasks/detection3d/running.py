"""Running a 3D detector over KITTI's frames."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.kitti.sensors import KittiFrames, as_cameras
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError
from gpueval.structures.cameras import Cameras
from gpueval.structures.kitti import KittiDetections
from gpueval.structures.notes import Noted
from gpueval.tasks.detection.adapters.base import describe
from gpueval.tasks.detection3d.adapters import outputs
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.detection3d.adapters.inputs import Detector3d
from gpueval.tasks.detection3d.adapters.outputs import ModelRows
from gpueval.tasks.labels import Classes


@dataclass(frozen=True)
class Detection3dRun:
    session: Session
    frames: KittiFrames
    ids: Sequence[str]
    adapter: Detector3d
    classes: Classes | None
    decode: Callable[[Any, dict[str, Any]], Any] | None
    head: AnchorHead | None
    projection: str | None

    def detect(self) -> Noted[KittiDetections]:
        """All ranks' detections in frame order."""
        rows = share_work(self.session, [1] * len(self.ids), outputs.no_rows(self.session.device), self._run)
        return outputs.relabel(rows, self.classes, self.ids)

    def _run(self, share: list[int]) -> Generator[Piece[ModelRows], None, None]:
        timed = self.session.stopwatch.on_device

        def step(frames: list[int], items: list[Any]) -> Piece[ModelRows]:
            with timed("preprocessing"):
                batch = self.adapter.batch(items, [self.ids[frame] for frame in frames])
                arguments = (self.adapter.preprocess or self.adapter.arguments)(batch)
            with self.session.running_model():
                output = self.adapter.forward(arguments)
            with timed("postprocessing"):
                cameras = cache(lambda: as_cameras([i["calib"] for i in items], _shapes(items)))
                rows = self._tabulate(output if self.decode is None else self.decode(output, batch), frames, cameras)
                if frames[0] == share[0]:  # wrong labels should stop the run now, not after the last frame
                    outputs.relabel(rows, self.classes, self.ids)
            return Piece(frames, rows, rows.kept)

        return self.session.map_batches(self.frames, share, step)

    def _tabulate(self, output: Any, frames: list[int], cameras: Callable[[], Cameras]) -> ModelRows:
        if self.head is not None:
            position, columns, real = self.head.detect(output, len(frames))
            rows = outputs.finish(self.head.settings.like, position, columns, frames, cameras, self.projection)
            return replace(rows, kept=rows.kept & real)
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], list):
            output = output[0]  # OpenPCDet adds its recall counts
        if not isinstance(output, list | tuple) or len(output) != len(frames) or isinstance(output[0], Tensor | list):
            raise ModelError(
                f"Expected a list with one output for each of {len(frames)} frames, but got {describe(output)}. "
                "Pass head= for the raw outputs of an anchor head, or decode= to convert any other."
            )
        places = [f"Frame {self.ids[frame]}" for frame in frames]
        return outputs.tabulate(output, frames, places, self.session.device, cameras, self.projection)


def _shapes(items: Sequence[Any]) -> Tensor:
    return torch.stack([item["image_shape"] for item in items])
