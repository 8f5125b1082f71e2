"""A frame's calibration, image and point cloud."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from gpueval.datasets.images import read_image_shape, read_rgb
from gpueval.datasets.kitti.layout import frame_files
from gpueval.datasets.typed_json import number_or_nan
from gpueval.errors import DataError, ModelError
from gpueval.files import PathLike, read_bytes, read_lines
from gpueval.structures.cameras import Cameras

Voxelize = Callable[[Tensor], Any]
VOXEL_FIELDS = ("voxels", "voxel_coords", "voxel_num_points")

USUAL_SHAPE = (375, 1242)
NO_IMAGES = "Without image_2, boxes were clipped to the usual 1242 x 375 pixels, though some frames are smaller."

NEEDED_MATRICES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
_MATRICES = dict.fromkeys(("P0", "P1", "P3", "Tr_imu_to_velo"), (3, 4)) | NEEDED_MATRICES


def read_calibration(path: PathLike) -> dict[str, Tensor]:
    """float64 matrices by name."""
    matrices = {}
    for number, line in enumerate(read_lines(Path(path)), 1):
        key, *words = line.replace(":", " ", 1).split() or [""]
        if key in _MATRICES:
            rows, columns = _MATRICES[key]
            values = np.array(list(map(number_or_nan, words)))
            if len(values) != rows * columns or not np.isfinite(values).all():
                raise DataError(f"{path}, line {number}: {key} needs {rows * columns} finite numbers between spaces.")
            matrices[key] = torch.from_numpy(values.reshape(rows, columns))
    for key in NEEDED_MATRICES:
        if key not in matrices:
            raise DataError(f"{path} has no line '{key}: ...'. Use the calibration files of the object benchmark.")
    return matrices


def read_cloud(path: PathLike) -> NDArray[np.float32]:
    data = read_bytes(path)
    if len(data) % 16:
        raise DataError(f"{path} is not rows of four float32 numbers. It may be cut short: copy it again.")
    return np.frombuffer(data, "<f4").reshape(-1, 4).astype(np.float32)


def as_cameras(calibrations: Sequence[Mapping[str, Tensor]], shapes: Tensor) -> Cameras:
    """`shapes` holds each image's height and width."""
    projection, rectify, from_lidar = (torch.stack([own[key] for own in calibrations]) for key in NEEDED_MATRICES)
    x, y, z = (rectify[:, :, step, None] * from_lidar[:, None, step] for step in range(3))
    frame = torch.arange(len(shapes), device=shapes.device)
    return Cameras(frame, projection, x + y + z, shapes.flip(1).double())


class KittiFrames(Dataset[Any]):
    """Each frame's `calib` and `image_shape`, and of `image`, `points` and the voxels only what is asked for."""

    def __init__(
        self,
        part: Path,
        ids: Sequence[str],
        fields: Collection[str] = (),
        voxelize: Voxelize | None = None,
        full_cloud: bool = False,
    ) -> None:
        self.fields, self.voxelize, self.full_cloud = fields, voxelize, full_cloud
        self.calibrations = frame_files(part / "calib", ids, ".txt", "3D boxes need each frame's calibration.")
        self.images: list[Path] = []
        self.clouds: list[str] = []
        if "images" in fields or (part / "image_2").is_dir():
            self.images = image_files(part, ids)
        self.warnings = [] if self.images else [NO_IMAGES]
        if "points" in fields or voxelize is not None:
            folder = part / "velodyne" if full_cloud else cloud_folder(part)
            self.clouds = frame_files(folder, ids, ".bin", "The model needs each frame's point cloud.")

    def __len__(self) -> int:
        return len(self.calibrations)

    def __getitem__(self, index: int) -> dict[str, object]:
        item: dict[str, Any] = {"calib": read_calibration(self.calibrations[index])}
        if "images" in self.fields:
            item["image"] = torch.from_numpy(read_rgb(self.images[index]))
            shape = item["image"].shape[:2]
        else:
            shape = read_image_shape(self.images[index]) if self.images else USUAL_SHAPE
        item["image_shape"] = torch.tensor(shape)
        if self.clouds:
            cloud, item["fault"] = _checked(read_cloud(self.clouds[index]), self.clouds[index], item["calib"], shape)
            points = torch.from_numpy(cloud if self.full_cloud else _in_view(cloud, item["calib"], shape))
            if "points" in self.fields:
                item["points"] = points
            if self.voxelize is not None:
                item |= _voxels(self.voxelize(points))
        return item


def cameras_of(items: Sequence[Mapping[str, Any]]) -> Cameras:
    return as_cameras([item["calib"] for item in items], torch.stack([item["image_shape"] for item in items]))


def cloud_folder(part: Path) -> Path:
    """velodyne, or without it the toolkits' copy that is cut to the camera's view."""
    whole, reduced = part / "velodyne", part / "velodyne_reduced"
    return reduced if reduced.is_dir() and not whole.is_dir() else whole


def image_files(part: Path, ids: Sequence[str]) -> list[Path]:
    return list(map(Path, frame_files(part / "image_2", ids, ".png", "Each frame of the split needs its image.")))


def _checked(
    cloud: NDArray[np.float32], path: str, calibration: Mapping[str, Tensor], shape: Sequence[int]
) -> tuple[NDArray[np.float32], str]:
    """The finite points, and a warning if the cloud is not what a lidar gives."""
    if not len(cloud):
        return cloud, f"The point cloud {path} is empty, so nothing can be found in it. Copy the data set again."
    if not np.isfinite(cloud).all():
        finite = np.isfinite(cloud).all(1)
        fault = f"The point cloud {path} holds NaN or infinity in {(~finite).sum():,} of {len(cloud):,} points"
        return cloud[finite], f"{fault}, which were left out. Check the converter that wrote it."
    sample = cloud[:: len(cloud) // 256 | 1]  # an odd step meets every column of rows that are too wide
    ahead, across, up = np.median(np.abs(sample[:, :3]), 0)
    if (sample[:, 3] < 0).mean() > 0.05 and sample[:, 3].min() < -1:
        cause = "does not look like rows of four float32 numbers: its reflectances are negative"
    elif up > max(3, 1.5 * across) or max(ahead, across) > 200:  # in a camera's frame z is the depth
        cause = f"is not in the lidar's frame: its median x, y and z are {ahead:.1f}, {across:.1f} and {up:.1f} m away"
    elif len(_in_view(sample, calibration, shape)) <= len(sample) / 100:
        cause = "is not in the lidar's frame: the camera sees next to none of its points"
    else:
        return cloud, ""
    return cloud, f"The point cloud {path} {cause}. It needs x forward, y left and z up in metres, and a reflectance."


def _in_view(cloud: NDArray[np.float32], calib: Mapping[str, Tensor], shape: Sequence[int]) -> NDArray[np.float32]:
    projection, rectify, from_lidar = (calib[key].numpy() for key in NEEDED_MATRICES)
    matrix = projection @ np.vstack([rectify @ from_lidar, [0, 0, 0, 1]])
    x, y, z = np.ascontiguousarray(cloud[:, :3].T)
    u, v, depth = (a * x + b * y + c * z + d for a, b, c, d in matrix.tolist())
    return cloud.compress((u >= 0) & (u < depth * shape[1]) & (v >= 0) & (v < depth * shape[0]), 0)


def _voxels(made: object) -> dict[str, Tensor]:
    if isinstance(made, list | tuple) and len(made) == 3 and all(isinstance(a, Tensor | np.ndarray) for a in made):
        # Copied, because voxelisers reuse their buffers.
        voxels, coords, counts = (torch.as_tensor(array).clone() for array in made)
        if coords.shape[1:] == (3,) and counts.shape == coords.shape[:1] == voxels.shape[:1]:
            return dict(zip(VOXEL_FIELDS, (voxels, coords, counts), strict=True))
    raise ModelError("voxelize must return the voxels [V, ...], their z, y, x cells [V, 3] and their point counts [V].")
