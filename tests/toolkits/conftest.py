"""Tests against other projects' own code, which each test imports itself."""

import importlib
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def package():
    """`package("ultralytics")` is a module of the `toolkits` extra. Its absence skips the test, except in CI."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture(scope="session")
def checkout():
    """`checkout("pysot")` is that repository's folder in $GPUEVAL_TOOLKITS, now on the path. Else the test skips."""

    def folder(name):
        parent = os.environ.get("GPUEVAL_TOOLKITS")
        if not parent or not (path := Path(parent, name)).is_dir():
            pytest.skip(f"needs a checkout of {name} in the folder that GPUEVAL_TOOLKITS names")
        if str(path) not in sys.path:
            sys.path.append(str(path))
        return path

    return folder
