"""Pretrained weights: downloaded once, checked by hash where one is known, and never swapped for others unasked."""

import hashlib
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from stochflow import UserError, storage
from stochflow.cli import need, note

State = dict[str, Tensor]


@dataclass(frozen=True)
class File:
    name: str  # in the cache's weights/ folder
    url: str
    sha256: str | None = None


HUB, GITHUB = "https://huggingface.co/", "https://github.com/"
FILES = {
    "standard": File(
        "pt_inception-2015-12-05-6726825d.pth",
        GITHUB + "mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth",
        "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    ),
    "torchvision": File(
        "inception_v3.tv_in1k.safetensors",
        HUB + "timm/inception_v3.tv_in1k/resolve/main/model.safetensors",
        "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
    ),
    "vgg16": File(
        "vgg16.tv_in1k.safetensors",
        HUB + "timm/vgg16.tv_in1k/resolve/main/model.safetensors",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    ),
    "lpips": File(
        "lpips-v0.1-vgg.pth",
        GITHUB + "richzhang/PerceptualSimilarity/raw/master/lpips/weights/v0.1/vgg.pth",
        "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
    ),
    "kl-f4": File("kl-f4.zip", "https://ommer-lab.com/files/latent-diffusion/kl-f4.zip"),
    "taesd3": File("taesd3.safetensors", HUB + "madebyollin/taesd3/resolve/main/diffusion_pytorch_model.safetensors"),
}


def download(file: File, path: Path) -> Path:
    if file.url.startswith(HUB):
        repository, name = file.url.removeprefix(HUB).split("/resolve/main/")
        return Path(need("huggingface_hub", "this download").hf_hub_download(repository, name))  # to the hub's cache
    note(f"Downloading {file.url}")
    torch.hub.download_url_to_file(file.url, str(path), file.sha256)
    return path


def fetch(name: str, otherwise: str = "", path: Path | None = None) -> Path:
    """The file, from the cache or the network. `otherwise` is the way out to offer if both fail."""
    file = FILES[name]
    path = path or storage.cache_folder("weights") / file.name
    if not path.exists():
        try:
            path = download(file, path)
        except UserError:
            raise
        except Exception as error:  # each client has its own errors for a network that does not answer
            problem = f"could not download the {name} weights ({type(error).__name__}). Save {file.url} as {path}"
            raise UserError(f"{problem},\nor {otherwise}." if otherwise else f"{problem}.") from error
    with path.open("rb") as content:
        if file.sha256 and hashlib.file_digest(content, "sha256").hexdigest() != file.sha256:
            raise UserError(f"{path} is not the published file: its SHA-256 hash differs. Delete it, and try again.")
    return path


class Ignored:
    """Stands in for the training callback that PyTorch Lightning pickled into its checkpoints."""


def read(path: Path) -> Any:
    """A .safetensors file, a PyTorch file, or a .zip with a model.ckpt in it. No code in it is ever run."""
    if path.suffix.lower() == ".safetensors":
        library = need("safetensors.torch", path.name)
        try:
            return library.load_file(path)
        except need("safetensors", path.name).SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
    stand_in = (Ignored, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")
    with torch.serialization.safe_globals([stand_in]):
        if path.suffix.lower() != ".zip":
            return storage.load(path)
        names = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
        if not (members := [name for name in names if Path(name).name == "model.ckpt"]):
            raise UserError(f"{path} is damaged, or has no model.ckpt in it.")
        return storage.load(unzipped(path, members[0]))


def unzipped(path: Path, member: str) -> Path:
    """A member of an archive, extracted to the cache once. Within the archive, every seek would inflate it anew."""
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(member)
        extracted = storage.cache_folder("weights") / f"{entry.CRC:08x}-{entry.file_size}.ckpt"
        with FileLock(extracted.with_suffix(".lock")):
            if not extracted.exists():
                try:
                    with archive.open(entry) as packed, storage.replacing(extracted) as file:
                        shutil.copyfileobj(packed, file)
                except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                    raise UserError(f"{path} is damaged: {error}") from None
    return extracted


def inception(name: str) -> State:
    """The state of `Inception`: the file's tensors without its classifier."""
    other = "torchvision" if name == "standard" else "standard"
    path = fetch(name, f"use --inception {other}. Only `standard` is comparable with published FID")
    return {key: tensor for key, tensor in read(path).items() if not key.startswith("fc.")}


def lpips() -> State:
    """The state of `LPIPS`. Its authors' package holds the small file too, and is not imported."""
    package = find_spec("lpips")
    installed = Path(package.origin).parent / "weights/v0.1/vgg.pth" if package and package.origin else None
    return as_lpips(read(fetch("lpips", "pip install --no-deps lpips==0.1.4", installed)) | read(fetch("vgg16")))


def as_lpips(published: State) -> State:
    """LPIPS's tensors under our names, from its own files or from latent diffusion's checkpoint."""
    state = {}
    for key, tensor in published.items():
        if match := re.fullmatch(r"(?:features|loss\.perceptual_loss\.net\.slice\d)\.(.+)", key):
            state[f"features.{match[1]}"] = tensor
        elif match := re.fullmatch(r"(?:loss\.perceptual_loss\.)?lin(\d)\.model\.1\.weight", key):
            state[f"weights.{match[1]}.weight"] = tensor
    return state
