import pytest

import gpueval
from tests.tasks.pose import data


class Files:
    """A data set on disk, with its predictions at hand in the 2018 format."""

    def __init__(self, folder, sequences, year=18, images=False):
        self.folder, self.sequences, self.benchmark = folder, sequences, f"posetrack{year}"
        self.root = data.write_data_set(folder / "set", sequences, year, images)
        self.annotations = self.root / "posetrack_data" / "annotations" / "val"
        self.documents = data.documents(sequences, "poses", year)

    def write(self):
        return data.write_folder(self.folder / "results", self.documents)

    def score(self, predictions=None, **options):
        """By default the `documents`, as they now are."""
        predictions = self.write() if predictions is None else predictions
        return gpueval.score(predictions, self.benchmark, **{"root": self.root} | options)

    def evaluate(self, model, **options):
        settings = {"root": self.root, "joints": "posetrack18", "progress": False}
        return gpueval.evaluate(model, self.benchmark, **settings | options)

    def rows(self):
        return [row for document in self.documents for row in document["annotations"]]


@pytest.fixture
def make(tmp_path_factory):
    return lambda *arguments, **settings: Files(tmp_path_factory.mktemp("pose"), *arguments, **settings)


@pytest.fixture
def files(make):
    return make(data.walkers(), images=True)


def same(first, second):
    return first.metrics == pytest.approx(second.metrics, abs=0, rel=0, nan_ok=True)


def warned(result, text):
    return any(text in warning for warning in result.warnings)
