"""--init RUN: a new run that starts from another's weights. It keeps that run's latent space, in which they work."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from stochflow import UserError, checkpoints, runs
from stochflow.checkpoints import Checkpoint
from stochflow.config import Config


def with_autoencoder(config: Config) -> Config:
    """The options with the autoencoder and the kind of network of the run that --init names, if it names one."""
    if not config.init:
        return config
    if typed := config.typed & {"vae", "vae_steps", "vae_width", "width", "network"}:
        raise UserError(f"--init takes its networks from that run. Leave out --{min(typed).replace('_', '-')}.")
    options = checkpoints.load(Path(config.init))["options"]
    vae = "none" if options["vae"] == "none" else str(Path(config.init, runs.AUTOENCODER))
    return replace(config, vae=vae, vae_steps=0, network=options["network"])


def load(run: str, channels: int) -> Checkpoint:
    """That run's checkpoint, if its flow can take images of that many channels."""
    checkpoint = checkpoints.load(Path(run))
    if checkpoint["options"]["method"] != "flow":
        raise UserError(f"--init {run} belongs to a baseline. Give a run of train.py.")
    if (own := checkpoint["codec"]["channels"]) != channels:
        raise UserError(f"--init {run} is for {own} channels, and these images have {channels}. See --bands.")
    return checkpoint


def copy_into(model: nn.Module, initial: Checkpoint, classes: Sequence[str]) -> None:
    """Give the model a run's averaged weights. A class that the run does not know starts as having no label."""
    weights = dict(initial["ema"])
    known = weights.pop("label.weight", None)
    if classes:
        rows = [0, *(initial["classes"].index(name) + 1 if name in initial["classes"] else 0 for name in classes)]
        weights["label.weight"] = 0 * model.get_parameter("label.weight").detach() if known is None else known[rows]
    elif known is not None:  # the embedding of no label was added to that of the time
        weights["time.2.bias"] = weights["time.2.bias"] + known[0]
    views = weights.pop("view.weight", None)
    if "view.weight" in model.state_dict():  # either run may be without labelled views
        weights["view.weight"] = model.state_dict()["view.weight"] if views is None else views
    model.load_state_dict(weights)
