import pytest
import torch

import gpueval
from gpueval.demo.network import TinySSD

pytestmark = pytest.mark.toolkit


def test_a_runners_checkpoint_loads_without_unpickling(package, tmp_path):
    mmengine = package("mmengine")
    network = TinySSD()
    config = mmengine.Config({"model": {"type": "TinySSD", "sizes": [1, 2]}})
    runner = package("mmengine.runner").Runner(network, str(tmp_path), cfg=config, log_level="ERROR")
    runner.message_hub.update_scalar("train/loss", 0.5)
    runner.message_hub.update_info("dataset_meta", {"sigmas": torch.ones(3).numpy()})
    runner._train_loop = type("Loop", (package("mmengine.runner").BaseLoop,), {"run": None})(runner, [])
    runner.train_loop.epoch = runner.train_loop.iter = 1
    runner.train_loop.dataloader = torch.utils.data.DataLoader([0])
    runner.save_checkpoint(str(tmp_path), "epoch_1.pth", save_optimizer=False, save_param_scheduler=False)
    with pytest.raises(Exception, match="HistoryBuffer"):
        torch.load(tmp_path / "epoch_1.pth")
    loaded = gpueval.load_model("gpueval.demo.network:TinySSD", tmp_path / "epoch_1.pth")
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)
