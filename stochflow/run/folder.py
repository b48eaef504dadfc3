"""Naming a run's folder, and holding it so that no other run is overwritten."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from stochflow import UserError, storage
from stochflow.hashing import digest
from stochflow.run import FILES, checkpoints
from stochflow.run.checkpoints import OPTIONS_FILE, Checkpoint, Options

LOCK = ".training.lock"
FREE_OPTIONS = {  # may change when resuming
    "data", "root", "out", "steps", "epochs", "save_every", "accumulate", "solver", "solver_steps", "kappa", "leap",
    # If one of these changes a training image, the digest of the inputs tells.
    "carved", "nodata", "pages", "channel_files", "headers",
}  # fmt: skip


def differences(options: Options, others: Options) -> list[str]:
    """The names of the options that differ in a way that makes another run."""
    return [name for name, value in options.items() if name not in FREE_OPTIONS and others.get(name) != value]


def default_folder(options: Options, defaults: Options, inputs: str) -> Path:
    """A run's folder without --out, such as runs/cells-size32-3fa9c1. It ends in a digest of the options and images."""
    changed = {name: options[name] for name in differences(options, defaults)}
    words = [Path(options["data"]).name, *(f"{name}{value}" for name, value in changed.items())]
    name = "-".join(re.sub(r"[^\w.]+", "_", word).strip("_")[:24] for word in words)[:120]
    folder = Path("runs", f"{name}-{digest(changed, inputs)[:6]}")
    if (folder / checkpoints.FILE).exists() and not can_end_at(checkpoints.load(folder), options["steps"]):
        return folder.with_name(f"{folder.name}-steps{options['steps']}")  # a run with more steps has taken the name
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
    for name in FILES:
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
