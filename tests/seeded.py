"""Weights and inputs that are the same on every machine, for comparing networks with other implementations."""

import zlib

import numpy as np
import torch


def array(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def weights(network):
    """A state for the network in which each tensor depends on its name and shape alone."""
    state = {}
    for name, tensor in network.state_dict().items():
        x = array(name, *tensor.shape) if tensor.ndim else tensor
        if tensor.ndim > 1:
            x = x * (2 / tensor[0].numel()) ** 0.5
        elif tensor.ndim == 1:
            x = 0.1 * x + name.endswith(("weight", "running_var"))
        state[name] = x
    return state


def images():
    """Two 8-bit images at Inception's own size, where libraries that resize differently still agree."""
    return (128 + 50 * array("images", 2, 3, 299, 299)).round().clamp(0, 255).byte()


def features():
    mixing = array("mixing", 16, 16)
    return array("x", 60, 16).double(), (array("y", 60, 16) @ mixing / 3 + 0.5).double()
