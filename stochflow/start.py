"""Before a run's first step: read its images, find its folder, and resume what is there or begin anew."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from stochflow import autoencoders, held_out, monitor, processes, runs, tasks
from stochflow.checkpoints import Checkpoint, Options
from stochflow.cli import UserError, note
from stochflow.config import Config
from stochflow.data import Dataset, Split
from stochflow.runs import Run
from stochflow.storage import digest


@contextmanager
def open_run(config: Config, method: str = "flow", signed: bool = False) -> Iterator[Run]:
    """The run that these options describe, held against other commands. Only the first process opens its folder.

    Images are standardised, unless the method or its autoencoder wants them `signed`: black at -1 and white at 1.
    """
    processes.check_batch(config.batch, config.accumulate)
    vae_choice = processes.on_first(autoencoders.find, config.vae)
    if vae_choice and vae_choice.finished and config.vae_steps:
        note("A run's autoencoder is used as it is, whatever --vae-steps says.")
    dataset = tasks.load(config)
    config = resolve_config(config, dataset["train"])
    origins = [images.origin() for images in dataset["train"].values()]
    if origins != processes.on_first(list, origins):
        raise UserError("this machine's training images differ from the first machine's.")
    inputs = digest(origins, vae_choice and (vae_choice.state, vae_choice.finished))
    with ExitStack() as held:
        folder, checkpoint = processes.on_first(held.enter_context, open_run_folder(config, method, dataset, inputs))
        signed = signed or bool(vae_choice and vae_choice.published)
        yield Run(folder, config, method, dataset, checkpoint, vae_choice, signed)


def resolve_config(config: Config, train: Split) -> Config:
    """Fill in the options that depend on the data."""
    targets = train["target"]
    if config.coupling == "grouped":
        sources, wanted = ({x.groups.get(name) for name in x.names} for x in (train["source"], targets))
        if None in wanted:
            raise UserError(f"--data {config.data} has no groups. Choose another --coupling.")
        if lonely := wanted - sources:
            raise UserError(
                f"the group {min(map(str, lonely))} has targets but no training source. Add some, or merge it."
            )
    steps = config.epochs * config.steps_per_epoch(len(targets)) if config.epochs else config.steps
    return replace(config, size=targets.shape[-1], steps=steps)


def stored_options(config: Config, method: str) -> Options:
    """The options as a checkpoint keeps them. An autoencoder's file counts by its contents, not by its path."""
    options = asdict(config) | {"method": method} | ({} if config.vae in autoencoders.NAMES else {"vae": "file"})
    options |= {"root": config.root and str(Path(config.root).resolve())}
    return options | ({} if config.data in tasks.TASKS else {"data": str(Path(config.data).resolve())})


@contextmanager
def open_run_folder(config: Config, method: str, dataset: Dataset, inputs: str) -> Iterator[tuple[Path, Checkpoint]]:
    """Hold the run's folder, save the held-out images in it, and give it with the checkpoint to go on from."""
    options = stored_options(config, method)
    defaults = asdict(tasks.configure({"data": config.data})) | {"method": "flow"}
    folder = Path(config.out) if config.out else runs.default_folder(options, defaults, inputs)
    with runs.claim(folder, options, inputs) as saved:
        checkpoint = saved or new_checkpoint(config, options, dataset["train"], inputs)
        checkpoint["options"] = options
        checkpoint["domains"] = {side: asdict(x.domain(dataset["test"][side])) for side, x in dataset["train"].items()}
        monitor.announce(config, method, folder, checkpoint["stage_one"])
        held_out.save(folder, dataset)
        yield folder, checkpoint


def new_checkpoint(config: Config, options: Options, train: Split, inputs: str) -> Checkpoint:
    """The checkpoint of step 0, before there is any network."""
    return {
        "options": options,
        "inputs": inputs,
        "domains": {},
        "classes": sorted(train["target"].class_counts()) if config.classes else [],
        "stage_one": int(config.two_stage * config.steps),
        "step": 0,
        "losses": torch.zeros(0, 2),
        "held_out_losses": {},
    }
