"""Runs KITTI with loader workers, under the start method, descriptor limit and fate that its arguments name."""

import json
import multiprocessing
import os
import resource
import signal
import sys

import cv2
import numpy as np
import psutil
import torch

import gpueval

if __name__ == "__main__":
    root, method, fate = sys.argv[1:]
    multiprocessing.set_start_method(method)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    cv2.setNumThreads(4)
    cv2.resize(np.zeros((2000, 2000, 3), np.uint8), (3000, 3000))  # starts OpenCV's pool
    seen = []

    def voxelize(cloud):  # pickle cannot send a function of a script's main block
        facts = [cv2.getNumThreads(), multiprocessing.parent_process() is not None]
        return torch.tensor([facts]).expand(50, 2), torch.zeros(50, 3), torch.zeros(50)

    def model(voxels):
        seen.extend(voxels.unique(dim=0).tolist())
        if fate == "kill":
            print(json.dumps([child.pid for child in psutil.Process().children(recursive=True)]), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return [{"scores": [], "labels": [], "boxes": []}] * (len(voxels) // 50)

    batch_size = 1 if fate == "kill" else 128
    gpueval.evaluate(model, "kitti", root=root, voxelize=voxelize, batch_size=batch_size, num_workers=2, device="cpu")
    print(json.dumps(seen))
