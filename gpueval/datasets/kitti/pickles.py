"""The toolkits' `result.pkl`, read without running what it names."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.errors import DataError
from gpueval.files import read_bytes
from gpueval.structures.scores import Array

SUFFIXES = (".pkl", ".pickle")


class _Recorded:
    """What a NumPy dtype or array was pickled as. NumPy's own unpickling would take any bytes for pointers."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.state[1]}{self.arguments[0]}")

    def array(self) -> Array:
        _, shape, dtype, fortran, data = self.state
        return _array(data, dtype, shape, "F" if fortran else "C")


def _array(data: Any, dtype: _Recorded, shape: Any, order: Any) -> Array:
    """`frombuffer` refuses a dtype that holds objects."""
    values = np.array(list(map(str, data))) if isinstance(data, list) else np.frombuffer(data, dtype.dtype())
    return values.reshape(shape, order=order).copy()


_ALLOWED: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Recorded,
    "numpy.ndarray": _Recorded,
    "numpy.core.multiarray._reconstruct": _Recorded,
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _array,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes in protocol 2, which mmengine writes
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": OrderedDict,
    # second.pytorch keeps tensors.
    "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
}


def read_pickle(path: Path) -> list[object]:
    """One output for each frame."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Callable[..., object]:
            if (build := _ALLOWED.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))) is None:
                raise DataError(
                    f"{path} holds a {module}.{name}, and loading that could run code. Results hold only lists, "
                    "dicts and arrays. If you trust the file, load it yourself and pass what it holds."
                )
            return lambda *arguments: build(*arguments)  # a pickle can set attributes on whatever it is given

    file = io.BytesIO(read_bytes(path))
    try:
        content = Unpickler(file).load()
        frames = list(map(_restored, content)) if isinstance(content, list | tuple) else None
    except DataError:
        raise
    except Exception as error:  # a damaged file fails anywhere in the unpickler
        raise DataError(f"{path} is not a pickle of results, or is cut short ({type(error).__name__}).") from error
    if frames is None:
        raise DataError(f"{path} holds a {type(content).__name__}. A result.pkl is a list with a dict for each frame.")
    if frames and isinstance(frames[0], dict) and "point_cloud" in frames[0]:
        raise DataError(f"{path} describes the data set and holds no results. Pass the test run's result.pkl.")
    return frames


def _restored(value: object, depth: int = 2) -> object:
    """A frame's dict, or the `metadata` in it, with its arrays."""
    if isinstance(value, Mapping) and depth:
        return {key: _restored(own, depth - 1) for key, own in value.items()}
    return value.array() if isinstance(value, _Recorded) else value
