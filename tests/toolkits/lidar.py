"""What the tests of the 3D toolkits share: real frames, seeded weights, and plain versions of compiled operators."""

import collections
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval.compat import get_label_annos

IDS = ["000008", "000134", "000200", "000201"]


def write_frames(cases, root):
    """The two real frames, and each again with a mirrored image and a turned copy of its cloud, partly unseen."""
    source = cases("kitti") / "kitti-frames/data/training"
    for folder in source.iterdir():
        (root / "training" / folder.name).mkdir(parents=True)
        for name, path in zip(IDS, sorted(folder.iterdir()) * 2, strict=True):
            shutil.copyfile(path, root / "training" / folder.name / f"{name}{path.suffix}")
    for name, angle in zip(IDS[2:], (0.6, -0.6), strict=True):
        cloud = np.fromfile(path := root / f"training/velodyne/{name}.bin", np.float32).reshape(-1, 4)
        turned = cloud.copy()
        turned[:, :2] = cloud[:, :2] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        np.concatenate([turned, cloud]).tofile(path)
        image = str(root / f"training/image_2/{name}.png")
        cv2.imwrite(image, cv2.imread(image)[:, ::-1])
    (root / "ImageSets").mkdir()
    (root / "ImageSets/val.txt").write_text("\n".join(IDS))
    return root


def stub(*names):
    """Lets modules that these tests never call be imported, with their submodules, where they are absent."""

    class Finder:
        def find_spec(self, name, path=None, target=None):
            wanted = any(f"{name}.".startswith(f"{own}.") for own in absent)
            return ModuleSpec(name, self, is_package=True) if wanted else None

        def create_module(self, spec):
            return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0")

        def exec_module(self, module):
            pass

    absent = [name for name in names if "." in name or find_spec(name) is None]
    sys.meta_path.insert(0, Finder())


def seeded(model):
    """Weights that carry the input through to the scores, where the usual start leaves them all alike."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            spread = 0.003 if any(key in name for key in ("conv_box", "conv_reg")) else (1.6 / weight[0].numel()) ** 0.5
            weight.data = torch.randn(weight.shape, generator=generator) * spread
    return model.eval()


def suppress(corners, threshold):
    """Greedy NMS on polygons [N, 4, 2] that come by falling score. Gives the positions kept."""
    import shapely

    shapes, left, kept = shapely.polygons(np.asarray(corners, np.float64)), np.arange(len(corners)), []
    while len(left):
        kept.append(int(left[0]))
        best, left = shapes[left[0]], left[1:]
        near = np.flatnonzero(shapely.intersects(best, shapes[left]))
        shared = shapely.area(shapely.intersection(best, shapes[left[near]]))
        left = np.delete(left, near[shared > threshold * (best.area + shapely.area(shapes[left[near]]) - shared)])
    return kept


def rectangles(boxes):
    """Corners of x, y, length, width, angle."""
    x, y, length, width, angle = np.asarray(boxes, np.float64).T
    offsets = np.array([1, -1, -1, 1]) * length[:, None] / 2 + 1j * np.array([1, 1, -1, -1]) * width[:, None] / 2
    points = (x + 1j * y)[:, None] + offsets * np.exp(1j * angle)[:, None]
    return np.stack([points.real, points.imag], 2)


def voxelize(points, size, bounds, most_points, most_voxels):
    """The voxels in the order of their first points, their z, y, x cells and their counts."""
    size, low, high = np.float32(size), np.float32(bounds[:3]), np.float32(bounds[3:])
    cells, members = np.floor((points[:, :3] - low) / size).astype(np.int32), {}
    inside = ((cells >= 0) & (cells < np.round((high - low) / size))).all(1)
    for row, cell in zip(np.flatnonzero(inside).tolist(), cells[inside, ::-1].tolist(), strict=True):
        members.setdefault(tuple(cell), []).append(row)
    groups = [rows[:most_points] for rows in members.values()][:most_voxels]
    voxels = np.zeros((len(groups), most_points, points.shape[1]), np.float32)
    for voxel, rows in zip(voxels, groups, strict=True):
        voxel[: len(rows)] = points[rows]
    return voxels, np.int32(list(members)[:most_voxels]), np.int32(list(map(len, groups)))


def evaluate(model, root, folder, **options):
    """The result, and its detections as they were saved."""
    result = gpueval.evaluate(model, "kitti", root=root, save=folder, progress=False, device="cpu", **options)
    return result, get_label_annos(folder / "data", IDS)


def assert_same(ours, theirs, least=10):
    """The same detections in the same order. The toolkits convert in float32, and some wrap their angles."""
    assert len({tuple(own["score"]) for own in theirs}) == len(IDS), "the weights hide the input"
    worst = {}
    for own, other in zip(ours, theirs, strict=True):
        assert len(other["name"]) >= least and own["name"].tolist() == other["name"].tolist()
        for key in ("score", "dimensions", "location", "rotation_y", "alpha", "bbox"):
            gap = own[key] - other[key]
            gap = np.angle(np.exp(1j * gap)) if key in ("rotation_y", "alpha") else gap
            worst[key] = max(worst.get(key, 0), float(np.abs(gap).max()))
    print(sum(len(own["name"]) for own in ours), "detections differ by at most", worst)
    assert worst.pop("score") == 0 and worst.pop("bbox") < 0.01 and max(worst.values()) < 2e-5


def old_names(patch):
    """What code from 2019 expects of NumPy and Python, and spconv 2's CPU layers where spconv 1 had its own."""
    patch.setattr(np, "meshgrid", lambda *axes, grid=np.meshgrid, **options: list(grid(*axes, **options)))
    for name in ("Iterable", "Sequence"):
        patch.setattr(collections, name, getattr(collections.abc, name), raising=False)
    layers = pytest.importorskip("spconv.pytorch")
    for name in ("SparseConvTensor", "SparseSequential", "SparseModule", "SubMConv3d", "SparseConv3d"):
        patch.setattr(sys.modules["spconv"], name, getattr(layers, name), raising=False)
