import pytest

import gpueval
from tests.tasks.detection.voc import data, reference


class Scene:
    """A data set on disk with result files, a detector that gives the same detections, and the right mAP."""

    frames = 7

    def __init__(self, folder):
        self.objects, detections = data.random_scene(3, self.frames)
        self.detections = sorted(detections, key=lambda row: row[0])
        self.root = data.write_data_set(folder / "VOCdevkit" / "VOC2007", self.objects, self.frames)
        self.results = data.write_results(folder / "results", self.detections)
        self.model = data.FrameDetector(self.detections, self.frames)
        self.curves = [
            reference.class_curve(
                *(
                    [(frame, *rest) for frame, own, *rest in rows if own == label]
                    for rows in (self.detections, self.objects)
                )
            )
            for label in range(3)
        ]
        self.expected = pytest.approx(sum(reference.average_precision(*c, True) for c in self.curves) / 3, abs=1e-14)

    def score(self, predictions=None, **options):
        settings = {"root": self.root, "categories": data.NAMES} | options
        return gpueval.score(self.results if predictions is None else predictions, "voc07", **settings)

    def evaluate(self, model=None, **options):
        settings = {"root": self.root, "categories": data.NAMES, "progress": False} | options
        return gpueval.evaluate(self.model if model is None else model, "voc07", **settings)

    def dicts(self):
        return data.as_dicts(self.detections, self.frames)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)
