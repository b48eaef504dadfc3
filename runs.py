"""The run folder, which holds all that is needed to resume or to sample, on any machine.

checkpoint.pt    the options, the normalisation, the weights, their average, the optimiser and the losses
autoencoder.pt   the run's own copy of its autoencoder, unless it works in pixels
held_out.npz     the validation and test images, as prepared
options.json, samples.png, loss.png    for people to read
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cli import UserError
from files import storage

FORMAT = 1
CHECKPOINT, AUTOENCODER, HELD_OUT = "checkpoint.pt", "autoencoder.pt", "held_out.npz"
OPTIONS, PICTURE, LOSS_PLOT, LOCK = "options.json", "samples.png", "loss.png", ".training.lock"
FREE_OPTIONS = {
    "data",
    "root",
    "out",
    "steps",
    "epochs",
    "save_every",
    "accumulate",
    "solver",
    "solver_steps",
    "kappa",
}  # may change when resuming

Plain = dict[str, Any]  # tensors, numbers, text, and lists and dictionaries of them


def differences(options: Plain, others: Plain) -> list[str]:
    return [name for name, value in options.items() if name not in FREE_OPTIONS and others.get(name) != value]


def default_folder(options: Plain, defaults: Plain, inputs: str) -> Path:
    """Such as runs/cells-size32-two_stage0.2-3fa9c1. The ending tells apart whatever the rest does not show."""
    changed = {name: options[name] for name in differences(options, defaults)}
    words = [Path(options["data"]).name, *(f"{name}{value}" for name, value in changed.items())]
    name = "-".join(re.sub(r"[^\w.]+", "_", word).strip("_")[:24] for word in words)[:120]
    folder = Path("runs", f"{name}-{storage.digest(changed, inputs)[:6]}")
    if (folder / CHECKPOINT).exists() and not can_end_at(load_checkpoint(folder), options["steps"]):
        return folder.with_name(f"{folder.name}-steps{options['steps']}")  # a longer run has the plain name
    return folder


def can_end_at(checkpoint: Plain, steps: int) -> bool:
    return steps >= checkpoint["step"] and steps > checkpoint["stage_one"]


@contextmanager
def claim(folder: Path, options: Plain, inputs: str) -> Iterator[Plain | None]:
    """Hold the folder for this process, and give the checkpoint to resume from, if there is one.

    `inputs` is a digest of the files that the run learns from.
    """
    for name in (AUTOENCODER, HELD_OUT, OPTIONS, PICTURE, LOSS_PLOT):
        if (folder / name).exists() and not (folder / CHECKPOINT).exists() and not started_here(folder):
            raise UserError(f"{folder} is not a run, and its {name} would be overwritten. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is training in {folder}. Wait for it, or choose another --out.") from None
    with held:
        checkpoint = load_checkpoint(folder) if (folder / CHECKPOINT).exists() else None
        if checkpoint:
            refuse_other_run(folder, checkpoint, options, inputs)
        storage.write(folder / OPTIONS, json.dumps({"stochflow_format": FORMAT} | options, indent=2).encode())
        yield checkpoint


def started_here(folder: Path) -> bool:
    """True of a run that was stopped before its first checkpoint."""
    return (folder / OPTIONS).is_file() and b'"stochflow_format"' in (folder / OPTIONS).read_bytes()


def refuse_other_run(folder: Path, checkpoint: Plain, options: Plain, inputs: str) -> None:
    stored = checkpoint["options"]
    found = [f"--{n.replace('_', '-')} {stored.get(n)} (not {options[n]})" for n in differences(options, stored)]
    if found:
        raise UserError(f"{folder} was trained with {', '.join(found)}. Use those to resume, or another --out.")
    if checkpoint["inputs"] != inputs:
        raise UserError(f"{folder} was trained on other data: the files have changed. Choose another --out.")
    if not can_end_at(checkpoint, options["steps"]):
        raise UserError(
            f"{folder} is at step {checkpoint['step']} of {stored['steps']}, and cannot end at --steps "
            f"{options['steps']}. Ask for more steps, or choose another --out."
        )


def save_checkpoint(folder: Path, checkpoint: Plain) -> None:
    storage.save(folder / CHECKPOINT, {"format": FORMAT} | checkpoint)


def load_checkpoint(folder: Path) -> Plain:
    if not (folder / CHECKPOINT).is_file():
        raise UserError(f"{folder} has no {CHECKPOINT}. Give the run folder that training printed.")
    checkpoint = storage.load(folder / CHECKPOINT)
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise UserError(f"{folder / CHECKPOINT} is not a stochflow checkpoint.")
    if checkpoint["format"] != FORMAT:
        raise UserError(f"{folder} has format {checkpoint['format']}, and this code reads {FORMAT}. Update stochflow.")
    return checkpoint


def save_autoencoder(folder: Path, autoencoder: Plain) -> None:
    storage.save(folder / AUTOENCODER, autoencoder)


def load_autoencoder(folder: Path, options: Plain) -> Plain | None:
    return None if options["vae"] == "none" else storage.load(folder / AUTOENCODER)
