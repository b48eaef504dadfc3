"""Weight files in their publishers' layouts, filled with seeded numbers."""

import sys
import types
import zipfile
from unittest import mock

import seeded
import torch
from conftest import ORACLES
from safetensors.torch import save_file

from stochflow import storage
from stochflow.pretrained.lpips import LPIPS
from stochflow.run.fine_tuning import make_critic

CALLBACK = "pytorch_lightning.callbacks.model_checkpoint"
SLICES = [4, 9, 16, 23, 30]  # where latent diffusion cuts VGG16's layers


def loss_tensors():
    state = {"logvar": torch.zeros(())} | {
        f"perceptual_loss.scaling_layer.{n}": torch.ones(1, 3, 1, 1) for n in ("shift", "scale")
    }
    state |= {f"discriminator.main.{key}": tensor for key, tensor in seeded.weights(make_critic()).items()}
    for key, tensor in seeded.weights(LPIPS()).items():
        kind, number, name = key.split(".")
        part = next(i for i, end in enumerate(SLICES, 1) if int(number) < end)
        own = f"net.slice{part}.{number}.{name}" if kind == "features" else f"lin{number}.model.1.weight"
        state[f"perceptual_loss.{own}"] = tensor if kind == "features" else tensor.abs()
    return {f"loss.{key}": tensor for key, tensor in state.items()}


def write_checkpoint(path, vae):
    """As PyTorch Lightning saved it, with one of its own classes as a key."""
    modules = {name: types.ModuleType(name) for name in (CALLBACK, CALLBACK.rpartition(".")[0], "pytorch_lightning")}
    callback = modules[CALLBACK].ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": CALLBACK})
    content = {"global_step": 176_991, "state_dict": seeded.weights(vae) | loss_tensors()}
    with mock.patch.dict(sys.modules, modules):
        torch.save(content | {"callbacks": {callback: {"best_model_score": torch.tensor(0.1)}}}, path)
    return path


def install_kl_f4(vae):
    folder = storage.cache_folder("weights")
    with zipfile.ZipFile(folder / "kl-f4.zip", "w") as archive:
        archive.write(write_checkpoint(folder / "scratch", vae), "model.ckpt")


def install_taesd3():
    save_file(seeded.tiny_weights(ORACLES["taesd3"]["shapes"]), storage.cache_folder("weights") / "taesd3.safetensors")
