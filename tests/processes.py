"""Real child processes."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
_PATH = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))


def python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": _PATH, "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def torchrun(ranks, *arguments, **settings):
    """`torchrun` on the CPU, such as `torchrun(2, "-m", "tests.tasks.detection.voc.ranks_job", folder)`."""
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return python(*launcher, *flags, *arguments, CUDA_VISIBLE_DEVICES="", **settings)


def two_nodes(arguments_of, **environment):
    """Two `torchrun` agents of one rank each, as on two machines. `arguments_of(node)` is what each runs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def node(number):
        flags = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = ["-m", "torch.distributed.run", *flags, *arguments_of(number)]
        return python(*command, check=False, CUDA_VISIBLE_DEVICES="", **environment)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(node, range(2)))
