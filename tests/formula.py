"""The seeded weights with which the `models` archive's outputs were made, as its README defines them."""

import zlib

import numpy as np
import torch


def formula_weights(description):
    weights = {}
    for key, shape in description["state_dict"].items():
        values = np.asarray(np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape))
        if values.ndim == 4:
            values = (values - values.mean((1, 2, 3), keepdims=True)) * np.sqrt(8 / values[0].size)
        elif key.endswith((".weight", ".running_var")):
            values = 1 + values / 4
        elif key.endswith((".bias", ".running_mean")):
            values = values / 10
        elif key.endswith("num_batches_tracked"):
            values = values * 0
        weights[key] = torch.tensor(values * description.get("gains", {}).get(key, 1), dtype=torch.float32)
    return weights
