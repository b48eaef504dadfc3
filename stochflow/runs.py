"""The run folder, which holds all that is needed to resume or to sample, on any machine.

checkpoint.pt    the options, the normalisation, the weights, their average, the optimiser and the losses
autoencoder.pt   the run's own copy of its autoencoder, unless it works in pixels
held_out.npz     the validation and test images, as prepared
options.json, samples.png, loss.png, log.csv    for people to read
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from stochflow import UserError, autoencoders, checkpoints, held_out, normalisation, storage
from stochflow.autoencoders import SavedAutoencoder
from stochflow.checkpoints import OPTIONS_FILE, Checkpoint, Options
from stochflow.config import Config
from stochflow.data import Dataset, Split
from stochflow.normalisation import Scale

AUTOENCODER, PICTURE, LOSS_PLOT, LOG = "autoencoder.pt", "samples.png", "loss.png", "log.csv"
LOCK = ".training.lock"
FREE_OPTIONS = {  # may change when resuming
    "data", "root", "out", "steps", "epochs", "save_every", "accumulate", "solver", "solver_steps", "kappa", "leap",
    "carved", "nodata", "pages", "channel_files",  # if one changes a training image, the digest of the inputs tells
}  # fmt: skip


@dataclass(frozen=True)
class Run:
    """A run that is open for training. `start.open_run` makes one."""

    folder: Path
    config: Config
    method: str  # "flow", or a baseline's name
    dataset: Dataset
    checkpoint: Checkpoint  # as it was last saved, or that of step 0
    vae_choice: autoencoders.Choice | None  # what --vae names
    signed: bool  # whether the networks want black at -1 and white at 1, in place of standardised images
    initial: Checkpoint | None = None  # of the run that --init names, until this one has weights of its own

    @property
    def validation(self) -> Split:
        """The validation split, less the duplicates of training images unless there is nothing else to show."""
        return {side: images.unseen() or images for side, images in self.dataset["val"].items()}

    @property
    def channels(self) -> int:
        """How many channels both sides' images are given, since a flow keeps its dimension."""
        return autoencoders.channels_for(self.vae_choice, self.dataset["train"])

    def fit_scale(self, side: str, filtered: Tensor | None = None) -> Scale:
        """The normalisation of a side's training images, or of a batch of them that was `filtered`.

        Under --invert, that of the sources turns dark into bright.
        """
        images = self.dataset["train"][side]
        sensor = images.recipe.span
        span = normalisation.band_ranges(sensor, images.shape[0]) if sensor else images.black_white
        summary, unfiltered = images.summary, None
        if filtered is not None:
            summary, unfiltered = normalisation.summarise([filtered], filtered.numel()), images.summary
        scale = normalisation.fit_scale(summary, span if self.signed else None, unfiltered)
        return replace(scale, std=-scale.std) if self.config.invert and side == "source" else scale


def differences(options: Options, others: Options) -> list[str]:
    """The names of the options that differ in a way that makes another run."""
    return [name for name, value in options.items() if name not in FREE_OPTIONS and others.get(name) != value]


def default_folder(options: Options, defaults: Options, inputs: str) -> Path:
    """A run's folder without --out, such as runs/cells-size32-3fa9c1. The ending tells apart what the rest does not."""
    changed = {name: options[name] for name in differences(options, defaults)}
    words = [Path(options["data"]).name, *(f"{name}{value}" for name, value in changed.items())]
    name = "-".join(re.sub(r"[^\w.]+", "_", word).strip("_")[:24] for word in words)[:120]
    folder = Path("runs", f"{name}-{storage.digest(changed, inputs)[:6]}")
    if (folder / checkpoints.FILE).exists() and not can_end_at(checkpoints.load(folder), options["steps"]):
        return folder.with_name(f"{folder.name}-steps{options['steps']}")  # a longer run has the plain name
    return folder


def namesakes(options: Options, defaults: Options) -> list[Path]:
    """The runs that the same command has made without --out, whatever its files were like then."""
    name = default_folder(options, defaults, "").name.rpartition("-")[0]
    found = [path.parent for path in sorted(Path("runs").glob(f"{name}-*/{checkpoints.FILE}"))]
    return [run for run in found if run == default_folder(options, defaults, checkpoints.load(run)["inputs"])]


def can_end_at(checkpoint: Checkpoint, steps: int) -> bool:
    return steps >= checkpoint["step"] and steps > checkpoint["stage_one"]


@contextmanager
def claim(folder: Path, options: Options, inputs: str) -> Iterator[Checkpoint | None]:
    """Hold the folder for this process, and give the checkpoint to resume from, if there is one.

    `inputs` is a digest of the files that the run learns from.
    """
    for name in (AUTOENCODER, held_out.FILE, OPTIONS_FILE, PICTURE, LOSS_PLOT, LOG):
        if (folder / name).exists() and not (folder / checkpoints.FILE).exists() and not started_here(folder):
            raise UserError(f"{folder} is not a run, and its {name} would be overwritten. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is training in {folder}. Wait for it, or choose another --out.") from None
    with held:
        checkpoint = checkpoints.load(folder) if (folder / checkpoints.FILE).exists() else None
        if checkpoint:
            refuse_other_run(folder, checkpoint, options, inputs)
        readable = json.dumps({"stochflow_format": checkpoints.FORMAT} | options, indent=2)
        storage.write(folder / OPTIONS_FILE, readable.encode())
        yield checkpoint


def started_here(folder: Path) -> bool:
    """Whether a folder holds a run, even one that was stopped before its first checkpoint."""
    return (folder / OPTIONS_FILE).is_file() and b'"stochflow_format"' in (folder / OPTIONS_FILE).read_bytes()


def refuse_other_run(folder: Path, checkpoint: Checkpoint, options: Options, inputs: str) -> None:
    stored = checkpoint["options"]
    found = [f"--{n.replace('_', '-')} {stored.get(n)} (not {options[n]})" for n in differences(options, stored)]
    if found:
        raise UserError(f"{folder} was trained with {', '.join(found)}. Use those to resume, or another --out.")
    if checkpoint["inputs"] != inputs:
        raise UserError(f"{folder} was trained on other data, or with another --vae file. Choose another --out.")
    if not can_end_at(checkpoint, options["steps"]):
        raise UserError(
            f"{folder} is at step {checkpoint['step']} of {stored['steps']}, and cannot end at --steps "
            f"{options['steps']}. Ask for more steps, or choose another --out."
        )


def write_log(folder: Path, training: list[list[float]], held_out_losses: dict[int, list[float]]) -> None:
    """Write log.csv anew, with a row for each step. The held-out losses are empty where they were not measured."""
    lines = ["step,v_loss,eta_loss,held_out_v_loss,held_out_eta_loss"]
    for step, (v, eta) in enumerate(training, 1):
        held = "{:g},{:g}".format(*held_out_losses[step]) if step in held_out_losses else ","
        lines.append(f"{step},{v:g},{eta:g},{held}")
    storage.write(folder / LOG, "\n".join([*lines, ""]).encode())


def save_autoencoder(folder: Path, autoencoder: SavedAutoencoder) -> None:
    storage.save(folder / AUTOENCODER, autoencoder)


def load_autoencoder(folder: Path, checkpoint: Checkpoint) -> SavedAutoencoder | None:
    """The run's own copy of its autoencoder, or None if it works in pixels."""
    return None if checkpoint["options"]["vae"] == "none" else storage.load(folder / AUTOENCODER)
