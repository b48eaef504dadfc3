"""checkpoint.pt: what it holds, and saving and loading it. Its keys change only with a migration."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor

from stochflow import UserError, storage
from stochflow.config import Config
from stochflow.run import migrations
from stochflow.run.provenance import Code

FILE, FORMAT = "checkpoint.pt", 4
OPTIONS_FILE = "options.json"  # the options again, for people to read

Options = dict[str, Any]  # the fields of a Config, and "method": "flow" or a baseline's name


class SavedAutoencoder(TypedDict):
    """What autoencoder.pt holds."""

    kind: str  # "linear", "train", "compact", "kl-f4" or "taesd3"
    architecture: dict[str, Any]  # the arguments of its class
    weights: dict[str, Tensor]


class Checkpoint(TypedDict):
    """A run's state, as tensors and plain data. A baseline has its own networks' keys in place of the last four."""

    options: Options
    inputs: str  # a digest of the training images, and of any autoencoder's file
    domains: dict[str, dict[str, Any]]  # side -> the fields of its Domain
    code: list[Code]  # each version of the code that has trained it
    classes: list[str]  # their names; class k has the label k + 1
    stage_one: int  # how many steps start from noise
    step: int  # how many are done
    losses: Tensor  # (step, 2): the v loss and the eta loss of each
    held_out_losses: dict[int, list[float]]  # the same on the validation split, by step
    # A new run gains these as it goes.
    codec: NotRequired[dict[str, Any]]  # the fields of vae.Codec, less the autoencoder
    unet: NotRequired[dict[str, Any]]  # the arguments of UNet
    model: NotRequired[dict[str, Tensor]]
    ema: NotRequired[dict[str, Tensor]]
    optimiser: NotRequired[dict[str, Any]]


def new(options: Options, inputs: str, classes: list[str]) -> Checkpoint:
    """The checkpoint of step 0, before there is any network."""
    return {
        "options": options,
        "inputs": inputs,
        "domains": {},
        "code": [],
        "classes": classes,
        "stage_one": int(options["two_stage"] * options["steps"]),
        "step": 0,
        "losses": torch.zeros(0, 2),
        "held_out_losses": {},
    }


def save(run: Path, checkpoint: Mapping[str, Any]) -> None:
    storage.save(run / FILE, {**checkpoint, "format": FORMAT})


def load(run: Path) -> Checkpoint:
    """The checkpoint in a run folder, on the CPU."""
    if not (run / FILE).is_file():
        if (run / OPTIONS_FILE).is_file():
            raise UserError(f"{run} was stopped before its first {FILE}. Run its training command again.")
        raise UserError(f"{run} has no {FILE}. Give the run folder that training printed.")
    checkpoint = storage.load(run / FILE)
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise UserError(f"{run / FILE} is not a stochflow checkpoint.")
    if checkpoint["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{run} has format {checkpoint['format']}, and this code reads {FORMAT}. Update stochflow.")
    if checkpoint["format"] == 1:
        checkpoint = migrations.from_format_1(checkpoint)
    if checkpoint["format"] <= 2:
        checkpoint = migrations.from_format_2(checkpoint)
    if checkpoint["format"] <= 3:
        checkpoint = migrations.from_format_3(checkpoint)
    defaults = {field.name: field.default for field in fields(Config)}  # for the options that were added since
    if unknown := checkpoint["options"].keys() - {*defaults, "method"}:
        raise UserError(f"{run} has the option {min(unknown)}, which this code lacks. Use the fork that made it.")
    return cast(Checkpoint, checkpoint | {"options": defaults | checkpoint["options"]})
