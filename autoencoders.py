"""Which autoencoder does --vae mean? Load it, or train it once for a dataset and keep it for later runs.

train           ours: a small relative of kl-f4, trained on the run's images. It keeps nearly all their detail.
compact         the same with a latent about as small as kl-f4's. Its decoder makes up the finest texture.
kl-f4, taesd3   the published weights, as they are or fine-tuned for --vae-steps
kl-f4-scratch   kl-f4's layers and loss, trained from nothing
FILE            the autoencoder.pt of a run, or a copy of either published file
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import devices
import train_published
import train_vae
from cli import UserError, note
from config import Config
from data import Split, repeat_channels
from files import storage, weights
from perceptual import LPIPS
from scales import Scale, normalise
from tiny_vae import TinyAutoencoder
from vae import Autoencoder

OURS = ("train", "compact")
NAMES = (*OURS, "none", "kl-f4", "kl-f4-scratch", "taesd3")

Saved = dict[str, Any]  # {"kind": ..., "architecture": the class's arguments, "weights": its state}


@dataclass(frozen=True)
class Start:
    """What --vae names, before any training."""

    kind: str  # one of OURS, "kl-f4" or "taesd3"
    state: weights.State | None = None  # a published file's tensors
    finished: Saved | None = None  # a run's autoencoder, which is used as it is

    @property
    def published(self) -> bool:
        """Then it takes three channels in [-1, 1]."""
        return self.kind not in OURS


def find(vae: str) -> Start | None:
    if vae == "none":
        return None
    if vae in (*OURS, "kl-f4-scratch"):
        return Start(vae.removesuffix("-scratch"))
    path = weights.fetch(vae, "give the file's path to --vae") if vae in NAMES else Path(vae)
    if not path.is_file():
        raise UserError(f"--vae {vae} is no file, and not one of {', '.join(NAMES)}.")
    content = weights.read(path)
    keys = set(content) if isinstance(content, dict) else set()
    if keys == {"kind", "architecture", "weights"}:
        return Start(content["kind"], finished=content)
    if "state_dict" in keys:
        return Start("kl-f4", content["state_dict"])
    if "encoder.layers.0.weight" in keys:
        return Start("taesd3", {key.replace(".layers.", "."): tensor for key, tensor in content.items()})
    raise UserError(f"{path} is not a run's autoencoder.pt, kl-f4's checkpoint or TAESD3's .safetensors file.")


def build(saved: Saved) -> Autoencoder | TinyAutoencoder:
    vae = TinyAutoencoder() if saved["kind"] == "taesd3" else Autoencoder(**saved["architecture"])
    vae.load_state_dict(saved["weights"])
    return devices.place(vae)


def load_published(network: nn.Module, state: weights.State, prefix: str = "") -> Any:
    """Every tensor must fit. Those of the training loss, under `loss.`, belong to other networks."""
    own = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    try:
        network.load_state_dict({key: tensor for key, tensor in own.items() if not key.startswith("loss.")})
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:150]
        raise UserError(f"the --vae file holds another model than kl-f4 or TAESD3: {cause}") from None
    return network


def fit(start: Start, draw: train_vae.Draw, shape: dict[str, Any], config: Config, unfinished: Path) -> Saved:
    torch.manual_seed(train_vae.SEED)
    state, steps = start.state or {}, config.vae_steps
    vae = TinyAutoencoder() if start.kind == "taesd3" else Autoencoder(**shape)
    if state:
        load_published(vae, state)
    if isinstance(vae, TinyAutoencoder):
        train_published.fit_tiny_decoder(vae, draw, steps, config.save_every, unfinished)
    elif start.kind in OURS:
        train_vae.fit(vae, start.kind, draw, steps, config.save_every, unfinished)
    elif steps:  # the published checkpoint brings its own LPIPS and critic
        lpips, critic = load_published(LPIPS(), weights.as_lpips(state) or weights.lpips()), None
        if "loss.discriminator.main.0.weight" in state:
            critic = load_published(train_published.make_critic(), state, "loss.discriminator.main.")
        train_published.fit_kl_f4(vae, lpips, critic, draw, steps, config.save_every, unfinished)
    return {"kind": start.kind, "architecture": shape, "weights": {k: w.cpu() for k, w in vae.state_dict().items()}}


def channels_for(start: Start | None, train: Split) -> int:
    """A flow keeps its dimension, so the side with fewer channels has them repeated."""
    channels = max(images.shape[0] for images in train.values())
    if start and start.published:
        if channels > 3:
            raise UserError(
                f"{start.kind} takes 3 channels, not {channels}. Pick them with --bands, or use --vae train."
            )
        return 3
    if start and start.finished and (own := start.finished["architecture"]["channels"]) != channels:
        raise UserError(f"the --vae file is for {own} channels, and these images have {channels}.")
    return channels


def obtain(start: Start, config: Config, train: Split, scales: dict[str, Scale]) -> Saved:
    """The autoencoder that an earlier run trained on these images, or else a new one."""
    if start.finished:
        if config.vae_steps:
            note("A run's autoencoder is used as it is, whatever --vae-steps says.")
        return start.finished
    channels, size = channels_for(start, train), train["target"].shape[-1]
    if start.kind == "kl-f4" and config.vae_steps and size < train_published.SMALLEST:
        raise UserError(f"training kl-f4 needs a --size of {train_published.SMALLEST} or more. Use --vae-steps 0.")
    if start.kind in OURS:
        shape = train_vae.architecture(start.kind, channels, size, config.vae_width)
    else:
        shape = {"width": config.vae_width} if config.vae_width and not start.state else {}

    def draw(count: int) -> Tensor:
        """A normalised batch, half of it from each side."""
        halves = {side: x.take(torch.randint(len(x), (count // 2,)).tolist()).pixels() for side, x in train.items()}
        normal = [normalise(devices.send(x, devices.precise()), scales[side]) for side, x in halves.items()]
        return devices.send(torch.cat([repeat_channels(x, channels) for x in normal]))

    code = (train_vae, train_published, Autoencoder, TinyAutoencoder)  # an edit to any of their files counts
    recipe = start.kind, start.state, shape, config.vae_steps, [Path(inspect.getfile(c)).read_bytes() for c in code]
    key = storage.digest([images.fingerprint() for images in train.values()], recipe)
    unfinished = storage.cache_folder("autoencoders") / f"{key}.unfinished.pt"
    if config.vae_steps:
        note(f"The autoencoder is trained once for these images, and kept in {unfinished.parent}.")
    saved = storage.cached("autoencoders", key, lambda: fit(start, draw, shape, config, unfinished))
    unfinished.unlink(missing_ok=True)
    return saved
