"""Pretrained weights: downloaded once, checked by hash, and never swapped for others without being asked."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

import storage
from cli import UserError, need, note

STANDARD_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth"
)
TORCHVISION_REPO = "timm/inception_v3.tv_in1k"
URLS = {
    "standard": STANDARD_URL,
    "torchvision": f"https://huggingface.co/{TORCHVISION_REPO}/resolve/main/model.safetensors",
}
FILES = {"standard": STANDARD_URL.rpartition("/")[2], "torchvision": "inception_v3.tv_in1k.safetensors"}
SHA256 = {
    "standard": "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    "torchvision": "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
}


def download(name: str, path: Path) -> Path:
    if name == "torchvision":
        hub = need("huggingface_hub", "--inception torchvision")
        return Path(hub.hf_hub_download(TORCHVISION_REPO, "model.safetensors"))  # into the hub's own cache
    note(f"Downloading {URLS[name]}")
    torch.hub.download_url_to_file(URLS[name], str(path), SHA256[name])
    return path


def inception(name: str) -> dict[str, Tensor]:
    """The state of `features.Inception`: the file's tensors without its classifier."""
    path = storage.cache_folder("weights") / FILES[name]
    if not path.exists():
        try:
            path = download(name, path)
        except UserError:
            raise
        except Exception as error:  # each client has its own errors for a network that does not answer
            (other,) = set(FILES) - {name}
            raise UserError(
                f"could not download the {name} Inception weights ({type(error).__name__}). "
                f"Save {URLS[name]} as {path},\n"
                f"or use --inception {other}. Only `standard` is comparable with published FID."
            ) from error
    if hashlib.sha256(path.read_bytes()).hexdigest() != SHA256[name]:
        raise UserError(f"{path} is not the published file: its SHA-256 hash differs. Delete it, and run this again.")
    state = storage.load(path) if name == "standard" else need("safetensors.torch", "this file").load_file(path)
    return {key: tensor for key, tensor in state.items() if not key.startswith("fc.")}
