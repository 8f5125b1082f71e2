"""Lets OpenMMLab's toolkits be imported with mmcv-lite, which has mmcv's Python and not its compiled operators."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class Operators(ModuleType):
    """`mmcv._ext`: it has every operator's name, and each raises when called, until a test sets its own."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"mmcv-lite has no compiled {name}")

        return missing


def install():
    """Call before importing mmdet, mmdet3d or mmpose. A full mmcv is left as it is."""
    if find_spec("mmcv._ext") is None:
        sys.modules["mmcv._ext"] = operators = Operators("mmcv._ext")
        operators.__spec__ = ModuleSpec("mmcv._ext", None)
