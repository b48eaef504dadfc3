"""A run's folder, which holds all that is needed to resume or to sample, on any machine.

    checkpoint.pt    the options, the normalisation, the weights, their average, the optimiser and the losses
    autoencoder.pt   the run's own copy of its autoencoder, unless it works in pixels
    held_out.npz     the validation and test images, as prepared
    options.json, samples.png, loss.png, log.csv    for people to read

`Run` reads one. `start.open_run` opens one for training, as a `TrainingRun`. No code outside this folder knows the
checkpoint's keys.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stochflow import UserError, cli, storage
from stochflow.data import Domain
from stochflow.run import checkpoints, held_out, migrations, provenance
from stochflow.run.checkpoints import Checkpoint, Options, SavedAutoencoder
from stochflow.storage.privacy import as_private_as

AUTOENCODER, PICTURE, LOSS_PLOT, LOG = "autoencoder.pt", "samples.png", "loss.png", "log.csv"
FILES = (checkpoints.OPTIONS_FILE, AUTOENCODER, held_out.FILE, PICTURE, LOSS_PLOT, LOG, checkpoints.FILE)


@dataclass(repr=False)
class Run:
    folder: Path
    checkpoint: Checkpoint  # as it was when the run was opened
    in_memory: dict[str, bytes] = field(default_factory=dict)  # the folder's files, if the folder was temporary

    @staticmethod
    def load(folder: Path) -> "Run":
        return Run(folder, checkpoints.load(folder))

    @staticmethod
    def for_sampling(folder: Path) -> "Run":
        """The run in that folder, if it holds a flow that can translate."""
        run = Run.load(folder)
        if run.method != "flow":
            raise UserError(f"{folder} belongs to a baseline, whose own command samples it.")
        progress = f"{folder} has reached step {run.step} of {run.options['steps']}"
        if run.step <= run.stage_one_steps:
            raise UserError(
                f"{progress}: it is in stage 1, and has seen no source image. Run its training command again."
            )
        if run.step < run.options["steps"]:
            cli.note(f"{progress}, and is not finished. Its training command goes on from there.")
        provenance.note_changes(folder, run.checkpoint["code"])
        run.checkpoint["domains"] = run.checkpoint["domains"] or migrations.recover_domains(folder, run.checkpoint)
        del run.checkpoint["model"], run.checkpoint["optimiser"]  # only training needs them, and they are large
        return run

    @property
    def options(self) -> Options:
        return self.checkpoint["options"]

    @property
    def method(self) -> str:
        """Either "flow", or the name of a baseline."""
        return self.options["method"]

    @property
    def inputs(self) -> str:
        """A digest of the training images, and of any autoencoder's file."""
        return self.checkpoint["inputs"]

    @property
    def step(self) -> int:
        return self.checkpoint["step"]

    @property
    def stage_one_steps(self) -> int:
        """How many steps start from noise. A run that is given more steps keeps this number."""
        return self.checkpoint["stage_one"]

    @property
    def classes(self) -> list[str]:
        return self.checkpoint["classes"]

    @property
    def domains(self) -> dict[str, Domain]:
        """What the "source" and the "target" images are like."""
        return {side: Domain.from_fields(stored) for side, stored in self.checkpoint["domains"].items()}

    @property
    def codec(self) -> dict[str, Any]:
        """The statistics of its `vae.Codec`."""
        return self.checkpoint["codec"]

    def autoencoder(self) -> SavedAutoencoder | None:
        """The run's own copy of its autoencoder, or None if it works in pixels."""
        return None if self.options["vae"] == "none" else storage.load(self.folder / AUTOENCODER)

    def trained_network(self, build: Callable[..., nn.Module]) -> nn.Module:
        """The network that `build` makes of the stored arguments, with the moving average of the weights."""
        try:
            with torch.random.fork_rng([]):  # its first weights are thrown away, and should cost no random numbers
                network = build(**self.checkpoint["unet"])
            network.load_state_dict(self.checkpoint["ema"])
        except (TypeError, RuntimeError) as error:
            cause = str(error).splitlines()[-1].strip()[:120]
            raise UserError(
                f"{self.folder} holds another network than this code's ({cause}). Use the fork that made it."
            ) from None
        return network

    def require_known(self, choices: Mapping[str, Collection[str]]) -> None:
        """Refuse a run that a fork made with a schedule, path, weighting or network of its own."""
        for name, known in choices.items():
            if (value := self.options[name]) not in known:
                raise UserError(f"this run has --{name} {value}, which this code lacks. Use the fork that made it.")

    def keep_in_memory(self) -> None:
        self.in_memory = self.files()

    def files(self) -> dict[str, bytes]:
        if self.in_memory:
            return self.in_memory
        now = Run.load(self.folder)
        if (now.inputs, now.step) != (self.inputs, self.step):
            raise UserError(f"{self.folder} has changed since this flow was read from it. Load it again.")
        return {name: (self.folder / name).read_bytes() for name in FILES if (self.folder / name).exists()}

    def copy_to(self, folder: Path) -> None:
        """Write the run's files into another folder, in which nothing is overwritten. The checkpoint goes last."""
        with cli.python_call():
            files = self.files()
            for name in FILES:
                if (folder / name).exists() and (folder / name).read_bytes() != files.get(name):
                    raise UserError(f"{folder} has another {name} already. Save this flow to a new folder.")
            with as_private_as([] if self.in_memory else [self.folder / name for name in files], folder):
                folder.mkdir(parents=True, exist_ok=True)
                for name in (name for name in files if not (folder / name).exists()):
                    storage.write(folder / name, files[name])
