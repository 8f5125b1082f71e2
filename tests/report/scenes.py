"""VOC scenes with planted faults."""

import random

import gpueval
from tests.tasks.detection.voc import data

FRAMES = 12


def spaced_objects():
    """Three objects a frame, one of each class, far apart."""
    rng = random.Random(0)
    corners = [(20 + 150 * (n % 3) + rng.randrange(30), 20 + rng.randrange(200)) for n in range(FRAMES * 3)]
    return [(n // 3, n % 3, False, [x, y, x + 59, y + 79]) for n, (x, y) in enumerate(corners)]


def perfect_detections():
    return [(frame, label, 0.9 - frame / 100, box) for frame, label, _, box in spaced_objects()]


def score(folder, detections, objects=None, frames=FRAMES, benchmark="voc07", names=data.NAMES, **options):
    root = data.write_data_set(folder, spaced_objects() if objects is None else objects, frames)
    if names != data.NAMES:
        for path in (root / "Annotations").iterdir():
            text = path.read_text(encoding="utf-8")
            for old, new in zip(data.NAMES, names, strict=True):
                text = text.replace(f">{old}<", f"><![CDATA[{new}]]><")
            path.write_text(text, encoding="utf-8")
    return gpueval.score(data.as_dicts(detections, frames), benchmark, root=root, categories=names, **options)
