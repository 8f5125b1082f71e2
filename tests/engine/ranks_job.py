"""Two ranks whose own process group must never be used, with a plain model and then a sharded one."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gpueval
from tests.tasks.detection.voc import data

if __name__ == "__main__":
    dist.init_process_group("gloo")

    def off_the_default_group(collective):
        def checked(*arguments, group=None, **settings):
            assert group or isinstance(arguments[-1], dist.ProcessGroup), "on a GPU this would start NCCL"
            return collective(*arguments, **settings | ({"group": group} if group else {}))

        return checked

    dist.all_gather, dist.all_gather_object = map(off_the_default_group, (dist.all_gather, dist.all_gather_object))
    model, settings = data.FrameDetector(data.random_scene(3, 7)[1], 7), {"categories": data.NAMES}
    result = gpueval.evaluate(model, "voc07", root=sys.argv[1], **settings)
    print(f"mAP {result.metrics['mAP']}", flush=True)  # in one write, since the ranks share a pipe
    evaluator = gpueval.Evaluator("voc07", **settings)
    evaluator.update(model.outputs, model.outputs)
    evaluator.compute()

    model.head = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    for sharded in (model, lambda images: model(images)):
        try:
            gpueval.evaluate(sharded, "voc07", root=sys.argv[1], **settings)
        except gpueval.GpuevalError as error:
            print(error, flush=True)
