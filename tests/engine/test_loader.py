"""Loader workers, as real processes."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import threading
from fractions import Fraction

import psutil
import pytest
import torch

from gpueval.engine.loader import PackedBatch, choose_workers
from gpueval.engine.session import Session
from tests.processes import CHECKOUT
from tests.tasks.detection3d import data

METHODS = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = data.write_data_set(tmp_path_factory.mktemp("kitti"), data.street_scene(frames=1))
    for first in list(root.glob("training/*/000000.*")):
        for frame in range(1, 400):
            shutil.copy(first, first.with_stem(f"{frame:06}"))
    (root / "ImageSets" / "val.txt").write_text("\n".join(f"{frame:06}" for frame in range(400)))
    return root


def first_line(*arguments):
    """Of the job's output. Reading it all would wait for any orphan too."""
    command = [sys.executable, "-m", "tests.engine.loader_job", *map(str, arguments)]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE) as job:
        alarm = threading.Timer(120, job.kill)
        alarm.start()
        line = job.stdout.readline()
    alarm.cancel()
    return json.loads(line)


@METHODS
def test_large_batches_need_few_descriptors_and_workers_use_one_opencv_thread(root, method):
    assert first_line(root, method, "live") == [[1, True]] * 4


@METHODS
def test_workers_die_with_their_parent(root, method):
    children = first_line(root, method, "kill")
    assert len(children) >= 2

    def running():
        return [
            own for own in psutil.process_iter(["status"]) if own.pid in children and own.info["status"] != "zombie"
        ]

    psutil.wait_procs(running(), timeout=4)  # torch's own watchdog takes 5 s, and then hangs
    orphans = running()
    for orphan in orphans:
        orphan.kill()
    assert not orphans


def test_what_cannot_be_pickled_is_loaded_without_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    workers = choose_workers(2, [threading.Lock()], [[0], [0]], torch.device("cpu"))
    assert workers.number == 0 and "spawn must pickle" in workers.warning
    assert choose_workers(2, [lambda: 0], [[0], [0]], torch.device("cpu")) == (2, None)


def test_a_packed_batch_is_one_tensor_and_gives_its_items_back(device):
    image = torch.arange(105, dtype=torch.uint8).view(5, 7, 3).permute(2, 0, 1)
    items = [(image, (5, 7)), {"a": torch.rand(3).double(), "none": torch.ones(0, 4), "flag": torch.tensor(True)}]
    batch = PackedBatch.of(items)
    assert batch.data.nbytes < 1024 and not any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(batch.items)))
    torch.testing.assert_close(batch.unpack(torch.device(device)), items, rtol=0, atol=0, check_device=False)


def test_frames_of_one_shape_share_batches():
    shapes = [Fraction(1 + frame % 3, 4) for frame in range(26)] + [Fraction(5), Fraction(6)]
    batches = [batch for batch, _ in Session.on(torch.device("cpu"), "auto").batches(range(28), range(28), shapes)]
    assert sorted(frame for batch in batches for frame in batch) == list(range(28)) and max(map(len, batches)) == 8
    assert sum(len({shapes[frame] for frame in batch}) for batch in batches) == 7  # 2, 2, 1, 1 and 1 passes
