"""checkpoint.pt: what it holds, and saving and loading it. Its keys change only with a migration."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor

from stochflow import UserError, migrations, provenance, storage
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Domain
from stochflow.provenance import Code

FILE, FORMAT = "checkpoint.pt", 3
OPTIONS_FILE = "options.json"  # the options again, for people to read

Options = dict[str, Any]  # the fields of a Config, and "method": "flow" or a baseline's name


class CodecState(TypedDict):
    """The statistics of a `latents.Codec`. Its autoencoder has a file of its own."""

    scales: dict[str, dict[str, Tensor]]  # side -> the fields of its Scale
    channels: int
    mean: Tensor
    std: Tensor
    kernel: Tensor | None
    keeps_brightness: bool
    keeps_tails: bool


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
    codec: NotRequired[CodecState]
    unet: NotRequired[dict[str, Any]]  # the arguments of UNet
    model: NotRequired[dict[str, Tensor]]
    ema: NotRequired[dict[str, Tensor]]
    optimiser: NotRequired[dict[str, Any]]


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
    added_since = {field.name: field.default for field in fields(Config) if field.name != "typed"}  # as by a fork
    return cast(Checkpoint, checkpoint | {"options": added_since | checkpoint["options"]})


def load_for_sampling(run: Path) -> Checkpoint:
    """A run's checkpoint, if it holds a flow that can translate."""
    checkpoint = load(run)
    if checkpoint["options"]["method"] != "flow":
        raise UserError(f"{run} belongs to a baseline, whose own command samples it.")
    progress = f"{run} has reached step {checkpoint['step']} of {checkpoint['options']['steps']}"
    if checkpoint["step"] <= checkpoint["stage_one"]:
        raise UserError(f"{progress}: it is in stage 1, and has seen no source image. Run its training command again.")
    if checkpoint["step"] < checkpoint["options"]["steps"]:
        note(f"{progress}, and is not finished. Its training command goes on from there.")
    provenance.note_changes(run, checkpoint["code"])
    checkpoint["domains"] = checkpoint["domains"] or migrations.recover_domains(run, checkpoint)
    return checkpoint


def require_known(options: Options, choices: Mapping[str, Collection[str]]) -> None:
    """Refuse a run that a fork made with a schedule, path, weighting or network of its own."""
    for name, known in choices.items():
        if options[name] not in known:
            raise UserError(f"this run has --{name} {options[name]}, which this code lacks. Use the fork that made it.")


def domains(checkpoint: Checkpoint) -> dict[str, Domain]:
    """What the run's "source" and "target" images are like."""
    return {side: Domain.from_fields(stored) for side, stored in checkpoint["domains"].items()}
