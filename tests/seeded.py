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


def tiny_weights(shapes):
    """For TAESD3, which has no normalisation to keep its residual blocks from growing."""
    zeros = {name: torch.zeros(tuple(getattr(shape, "shape", shape))) for name, shape in shapes.items()}
    return {name: array(name, *x.shape) * (0.1 if x.ndim == 1 else x[0].numel() ** -0.5) for name, x in zeros.items()}


def pair():
    x = (array("scene", 2, 3, 20, 24).cumsum(2) / 5).tanh()
    return x, (0.8 * x + 0.1 + 0.2 * array("error", 2, 3, 20, 24)).clamp(-1, 1)


def masks():
    """Class numbers with some -1 to ignore, and logits that are partly right."""
    logits = array("logits", 2, 4, 9, 9)
    return (logits + array("doubt", 2, 4, 9, 9)).argmax(1).masked_fill(array("clouds", 2, 9, 9) > 1, -1), logits


def labels():
    """With ties among the logits."""
    logits = array("strengths", 40, 5)
    return logits + array("mistakes", 40, 5) > 0.5, (2 * logits).round()
