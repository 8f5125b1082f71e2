"""Real child processes."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(CHECKOUT), "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def torchrun(ranks, *arguments, **settings):
    """`torchrun` on the CPU, such as `torchrun(2, "-m", "tests.voc.ranks_job", folder)`."""
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return python(*launcher, *flags, *arguments, CUDA_VISIBLE_DEVICES="", **settings)
