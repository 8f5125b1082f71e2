import pytest

import gpueval
from tests.tasks.detection3d import data, reference


class Street:
    """A data set on disk with result files, and a lidar detector that gives the same detections."""

    def __init__(self, folder, scene, metrics):
        self.scene, self.metrics, self.expected = scene, metrics, pytest.approx(metrics, abs=1e-9)
        self.root = data.write_data_set(folder / "kitti", scene)
        self.part = self.root / "training"
        self.results = data.write_objects(folder / "results", [found for _, found in scene])
        self.model = data.LidarDetector(scene)

    def score(self, predictions=None, **options):
        return gpueval.score(
            self.results if predictions is None else predictions, "kitti", **{"root": self.root} | options
        )

    def evaluate(self, model=None, **options):
        return gpueval.evaluate(model or self.model, "kitti", root=self.root, progress=False, **options)

    def only(self, *overlaps):
        kept = {name: value for name, value in self.metrics.items() if name.split("/")[1].split("@")[0] in overlaps}
        return pytest.approx(kept, abs=1e-9)


@pytest.fixture(scope="session")
def scored_street():
    scene = data.street_scene()
    scene[3] = (scene[3][0], [])
    return scene, reference.metrics(scene, list(data.SIZES))


@pytest.fixture
def street(tmp_path, scored_street):
    return Street(tmp_path, *scored_street)
