"""`gpueval demo`."""

from pathlib import Path

from gpueval.api import evaluate
from gpueval.demo.drawings import SHAPES, write_data_set
from gpueval.demo.network import CHECKPOINT
from gpueval.engine.building import load_model
from gpueval.report.result import Result

_FRAMES = 120


def run_demo(save: str, device: str | None = None, backend: str = "auto") -> Result:
    root = Path(save).expanduser() / "drawings"
    print(f"Drawing {_FRAMES} pictures of shapes in the VOC layout, and running a tiny trained SSD over them.\n")
    write_data_set(root, _FRAMES)
    model = load_model("gpueval.demo.network:TinySSD", CHECKPOINT)
    return evaluate(model, "voc07", root=root, categories=SHAPES, save=save, device=device, backend=backend)
