"""Models without their source: TorchScript, `torch.export` and ONNX."""

import ast
import contextlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only, tree_unflatten

from gpueval.errors import ModelError

SUFFIXES = (".onnx", ".pt2", ".torchscript", ".ts", ".jit", ".pt")

Shape = tuple[int | None, ...]  # None where the size is free


class Exported(ABC):
    """A program that says what it takes. One that was exported for a fixed batch size takes any here."""

    name: str
    shape: Shape | None = None  # of the first input, or of the first image where that is a list
    takes_list = False
    input_names: Sequence[str] = ()
    batch: int | None = None
    dtype = torch.float32
    metadata: Mapping[str, Any] = {}  # what the exporter left in the file
    device = torch.device("cpu")

    @abstractmethod
    def on(self, device: torch.device) -> "Exported":
        """The same program for that device. This one stays as it is."""

    @abstractmethod
    def run(self, *arguments: Any, **named: Any) -> Any: ...

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        inputs = (arguments, named)
        if self.shape is not None and not self.takes_list:
            leading = [named[name] for name in self.input_names[:1] if name in named and not arguments]
            given = tree_leaves((leading, inputs))[0].shape[1:]
            if any(side not in (None, own) for side, own in zip(self.shape[1:], given, strict=False)):
                raise ModelError(
                    f"The model was exported for inputs of shape {list(self.shape[1:])}, and would get {list(given)}. "
                    "Leave out the option that sets the size, or export the model for that size."
                )
        if (size := self.batch) is None:
            return self.run(*arguments, **named)
        count = len(arguments[0] if self.takes_list else tree_leaves(inputs)[0])
        outputs = []
        for first in range(0, count, size):
            rows = [min(row, count - 1) for row in range(first, first + size)]  # the last input fills the batch
            if self.takes_list:
                outputs += self.run([arguments[0][row] for row in rows])
            else:
                own, own_named = tree_map_only(Tensor, partial(_rows, rows), inputs)
                outputs.append(self.run(*own, **own_named))
        return outputs[:count] if self.takes_list else _joined(outputs, size, count)


def _rows(rows: Sequence[int], tensor: Tensor) -> Tensor:
    return torch.stack([tensor[row] for row in rows])


def _joined(outputs: Sequence[Any], size: int, count: int) -> Any:
    """Tensors with a row for each input are joined. Others, such as an SSD's priors, are the same each time."""
    if isinstance(outputs[0], list) and all(isinstance(one, Mapping) for one in outputs[0]):
        return [one for output in outputs for one in output][:count]

    def join(*parts: object) -> object:
        tensors = [part for part in parts if isinstance(part, Tensor) and part.shape[:1] == (size,)]
        return torch.cat(tensors)[:count] if len(tensors) == len(parts) else parts[0]

    return tree_map(join, *outputs)


class Script(Exported):
    name = "torchscript"

    def __init__(self, module: Any, metadata: Mapping[str, Any] = {}) -> None:
        self.module, self.metadata = module, metadata
        self.takes_list = str(module.forward.schema.arguments[1].type).startswith("List")
        # Freezing turns the weights into constants of the graph.
        constants = (node.t("value") for node in module.graph.findAllNodes("prim::Constant") if _is_tensor(node))
        weights = [own for own in [*module.parameters(), *constants] if own.is_floating_point() and own.ndim > 1]
        if weights:
            self.dtype, self.device = weights[0].dtype, weights[0].device

    def on(self, device: torch.device) -> "Script":
        if device == self.device and not getattr(self.module, "training", False):
            return self
        torch.jit.save(self.module, saved := io.BytesIO())  # `to` would leave the constants behind
        return Script(torch.jit.load(io.BytesIO(saved.getvalue()), map_location=device).eval(), self.metadata)

    def run(self, *arguments: Any, **named: Any) -> Any:
        return self.module(*arguments, **named)


def _is_tensor(node: Any) -> bool:
    return bool(node.hasAttribute("value") and node.kindOf("value") == "t")


class Program(Exported):
    """What `torch.export` made: an `ExportedProgram`, or its `module()`."""

    name = "torch.export"

    def __init__(self, module: Any) -> None:
        self.module = module
        examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        arguments, named = tree_unflatten(examples, module._in_spec)
        first, self.input_names = [*arguments, *named.values()][0], list(named)
        self.takes_list = isinstance(first, list | tuple)
        image = first[0] if self.takes_list else first
        self.shape = tuple(side if isinstance(side, int) else None for side in image.shape)
        self.batch = len(first) if self.takes_list else self.shape[0]
        self.dtype, self.device = image.dtype, image.device

    def on(self, device: torch.device) -> "Exported":
        if device != self.device:
            raise ModelError(
                f"This module was exported for {self.device}, and cannot move to {device}. Pass the ExportedProgram "
                f"itself, or device='{self.device}'."
            )
        return self

    def run(self, *arguments: Any, **named: Any) -> Any:
        return self.module(*arguments, **named)


class MovableProgram(Program):
    def __init__(self, program: Any) -> None:
        super().__init__(program.module())
        self.program = program

    def on(self, device: torch.device) -> Exported:
        from torch.export.passes import move_to_device_pass

        return self if device == self.device else MovableProgram(move_to_device_pass(deepcopy(self.program), device))


class Onnx(Exported):
    name = "onnx"

    def __init__(self, session: Any, path: Path | None = None) -> None:
        self.session, self.path, self.inputs = session, path, session.get_inputs()
        self.input_names = [own.name for own in self.inputs]
        self.metadata = {key: _literal(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
        self.shape = tuple(side if isinstance(side, int) else None for side in self.inputs[0].shape)
        # torchvision's detectors become one input for each image of the list.
        self.takes_list = len(self.shape) == 3 and self.shape[0] == 3
        self.batch = len(self.inputs) if self.takes_list else self.shape[0]
        self.dtype = torch.float16 if self.inputs[0].type == "tensor(float16)" else torch.float32

    @classmethod
    def of(cls, path: Path, device: torch.device) -> "Onnx":
        try:
            import onnxruntime
        except ImportError as error:
            raise ModelError("An ONNX file needs onnxruntime, or onnxruntime-gpu for a GPU.") from error
        on_gpu = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        providers = [("CUDAExecutionProvider", {"device_id": device.index})] * on_gpu
        return cls(onnxruntime.InferenceSession(path, providers=[*providers, "CPUExecutionProvider"]), path)

    def on(self, device: torch.device) -> "Onnx":
        return self if self.path is None or device.type == "cpu" else Onnx.of(self.path, device)

    def run(self, *arguments: Any, **named: Any) -> Any:
        names = self.input_names
        given = dict(zip(names, [*tree_leaves(arguments), *named.values()], strict=False))
        given |= {name: value for name, value in named.items() if name in names}
        if missing := [name for name in names if name not in given]:
            raise ModelError(f"This ONNX model also takes {missing}. Pass a preprocess= that returns inputs by name.")
        arrays = self.session.run(None, {name: given[name].cpu().numpy() for name in names})
        outputs = tuple(torch.from_numpy(array).to(given[names[0]].device) for array in arrays)
        if self.takes_list or _are_detections(outputs):
            step = len(outputs) // len(names)
            return [_as_dict(outputs[first : first + step]) for first in range(0, len(outputs), step)]
        return outputs[0] if len(outputs) == 1 else outputs


def _literal(text: str) -> object:
    """ONNX keeps only text, so Ultralytics writes its class names as Python prints them."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _are_detections(outputs: Sequence[Tensor]) -> bool:
    return len(outputs) > 2 and outputs[0].shape[1:] == (4,) and outputs[1].ndim == outputs[2].ndim == 1


def _as_dict(outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """torchvision's dict, whose keys the export has lost and whose order differs between its detectors."""
    keys = {(2, True): "boxes", (1, True): "scores", (1, False): "labels", (3, True): "keypoints", (4, True): "masks"}
    return {keys.get((own.ndim, own.is_floating_point()), ""): own for own in reversed(outputs)}


def is_program(model: object) -> bool:
    return isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")


def as_exported(model: object) -> Exported | None:
    if isinstance(model, Exported):
        return model
    if isinstance(model, torch.jit.ScriptModule):
        return Script(model)
    if isinstance(model, torch.export.ExportedProgram):
        return MovableProgram(model)
    if is_program(model):
        return Program(model)
    return Onnx(model) if type(model).__name__ == "InferenceSession" else None


def load_exported(path: Path) -> Exported:
    if not path.is_file():
        raise ModelError(f"There is no model file {path}.")
    try:
        if path.suffix.lower() == ".onnx":
            return Onnx.of(path, torch.device("cpu"))
        if path.suffix.lower() == ".pt2":
            return MovableProgram(torch.export.load(path))
        import torchvision  # noqa: F401  # registers the operators of its detectors

        files = {"config.txt": ""}  # Ultralytics' description
        module, metadata = torch.jit.load(path, map_location="cpu", _extra_files=files), {}
        with contextlib.suppress(ValueError, TypeError):
            metadata = dict(json.loads(files["config.txt"]))
        return Script(module, metadata)
    except ModelError:
        raise
    except Exception as error:  # each runtime has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{path} is no exported model. For Ultralytics' file write ultralytics:FILE. Other weights need the "
            f"model's name, with the file as its checkpoint. If it is an export: {reason:.100}"
        ) from error
