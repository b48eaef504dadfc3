"""Before a run's first step: read its images, find its folder, and resume what is there or begin anew."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stochflow import (
    UserError,
    autoencoders,
    checkpoints,
    held_out,
    initial_weights,
    monitor,
    privacy,
    processes,
    runs,
    tasks,
)
from stochflow.checkpoints import Checkpoint, Options
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Split
from stochflow.migrations import recover_carved
from stochflow.polarity import refuse_opposite
from stochflow.provenance import with_current
from stochflow.runs import Run
from stochflow.storage import digest
from stochflow.tasks.folder import missing_parts

MOST_BANDS = 300  # the UNet's first and last layers grow with them
BATCH_VALUES = 2**24  # the default batch shrinks until it has no more


class Setup(NamedTuple):
    """A run's options and what it learns from."""

    config: Config
    dataset: Dataset
    vae_choice: autoencoders.Choice | None
    inputs: str  # a digest of the training images, and of any autoencoder's file


@contextmanager
def open_run(config: Config, method: str = "flow", signed: bool = False) -> Iterator[Run]:
    """The run that these options describe, held against other commands. Only the first process opens its folder.

    Images are standardised, unless the method or its autoencoder wants them `signed`: black at -1 and white at 1.
    """
    if not (config.out and processes.on_first(Path(config.out, checkpoints.FILE).exists)):
        config = processes.on_first(initial_weights.with_autoencoder, config)
    setup = find_run(config, method)
    config, dataset, vae_choice = setup.config, setup.dataset, setup.vae_choice
    processes.check_batch(config.batch, config.accumulate)
    if setup.inputs != processes.on_first(str, setup.inputs):
        raise UserError("this machine's training images differ from the first machine's.")
    if vae_choice and vae_choice.finished and "vae_steps" in config.typed:
        note("A run's autoencoder is used as it is, whatever --vae-steps says.")
    if config.vae == "linear" and config.typed & {"vae_steps", "vae_width"}:
        note("The linear autoencoder has no steps and no width. For one that is trained, add --vae train.")
    if config.vae == "kl-f4-scratch" and not config.vae_steps:
        note("With --vae-steps 0 this autoencoder stays random, and so will the images. Try --vae linear.")
    with ExitStack() as held:
        folder, checkpoint = processes.on_first(held.enter_context, open_run_folder(setup, method))
        signed = signed or bool(vae_choice and vae_choice.published)
        run = Run(folder, config, method, dataset, checkpoint, vae_choice, signed)
        if config.init and not checkpoint["step"]:
            run = replace(run, initial=processes.on_first(initial_weights.load, config.init, run.channels))
        yield run


def find_run(config: Config, method: str) -> Setup:
    """The run that --out names; without it, the one that the same command made of these files, or else a new one."""
    if config.out:
        return read_inputs(processes.on_first(resumed, config, Path(config.out), method))
    new = read_inputs(config)
    options = stored_options(new.config, method)
    plain = tasks.configure({"data": config.data, "root": config.root, "paired": config.paired})
    defaults = stored_options(plain, "flow")
    for folder in processes.on_first(runs.namesakes, options, defaults):
        earlier = processes.on_first(resumed, config, folder, method)
        same_options = earlier == replace(new.config, out=earlier.out)
        setup = new._replace(config=earlier) if same_options else read_inputs(earlier)
        if setup.inputs == processes.on_first(checkpoints.load, folder)["inputs"]:
            return setup
    folder = processes.on_first(runs.default_folder, options, defaults, new.inputs)
    return new._replace(config=replace(new.config, out=str(folder)))


def resumed(config: Config, folder: Path, method: str) -> Config:
    """The options for that folder. If it holds a run of this method, all that were not typed are the run's own."""
    config = replace(config, out=str(folder))
    stored = checkpoints.load(folder)["options"] if (folder / checkpoints.FILE).exists() else {}
    if stored.get("method") != method:
        return config
    typed = config.typed | {"out", "typed"} | ({"epochs"} if "steps" in config.typed else set())
    typed |= {"two_stage"} if config.two_stage and not stored["two_stage"] else set()  # the bare flag, on a run without
    stored |= {"vae": str(folder / runs.AUTOENCODER)} if stored["vae"] == "file" else {}
    flags = {name: getattr(config, name) for name in typed} | {"typed": config.typed | {"batch"}}
    return stored_config(folder, stored | flags)


def stored_config(run: Path, options: Mapping[str, Any]) -> Config:
    """The Config of a run's stored options, with which its data load as they did in training."""
    config = Config(**{name: value for name, value in options.items() if name != "method"})
    return config if options["carved"] is not None else replace(config, carved=recover_carved(run, config))


def read_inputs(config: Config) -> Setup:
    """Find the autoencoder and read the images that the options name."""
    vae_choice, dataset = processes.on_first(autoencoders.find, config.vae), tasks.load(config)
    origins = [images.origin() for images in dataset["train"].values()]
    inputs = digest(origins, vae_choice and (vae_choice.state, vae_choice.finished))
    return Setup(resolve_config(config, dataset["train"]), dataset, vae_choice, inputs)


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
    if config.data not in tasks.TASKS:
        if config.invert is None and config.coupling != "paired":  # true pairs teach the inversion themselves
            refuse_opposite(train)
        config = replace(config, carved=tuple(sorted({*config.carved, *missing_parts(config)})))
    channels = max(images.shape[0] for images in train.values())
    if "batch" not in config.typed:  # a new run, on its defaults
        if channels > MOST_BANDS:
            raise UserError(f"{channels} bands is past the limit of {MOST_BANDS} for training. Pick some with --bands.")
        if config.data not in tasks.TASKS:
            fitting = max(1, BATCH_VALUES // (channels * targets.shape[-1] ** 2))
            config = replace(config, batch=min(config.batch, 2 ** (fitting.bit_length() - 1)))
    steps = config.epochs * config.steps_per_epoch(len(targets.patches or targets)) if config.epochs else config.steps
    return replace(config, steps=steps, invert=bool(config.invert))


def stored_options(config: Config, method: str) -> Options:
    """The options as a checkpoint keeps them. An autoencoder's file counts by its contents, not by its path."""
    options = asdict(config) | {"method": method} | ({} if config.vae in autoencoders.NAMES else {"vae": "file"})
    del options["typed"]
    options["invert"] = bool(config.invert)
    options |= {name: options[name] and str(Path(options[name]).resolve()) for name in ("root", "init")}
    return options | ({} if config.data in tasks.TASKS else {"data": str(Path(config.data).resolve())})


@contextmanager
def open_run_folder(setup: Setup, method: str) -> Iterator[tuple[Path, Checkpoint]]:
    """Hold the run's folder, save the held-out images in it, and give it with the checkpoint to go on from."""
    config, dataset, _, inputs = setup
    folder, options = Path(str(config.out)), stored_options(config, method)
    files = {path for split in dataset.values() for images in split.values() for path in images.paths()}
    with privacy.as_private_as(files, folder) as closed, runs.claim(folder, options, inputs) as saved:
        privacy.restrict([folder / held_out.FILE, folder / runs.PICTURE], closed)
        checkpoint = saved or new_checkpoint(config, options, dataset["train"], inputs)
        recovered = checkpoint["options"]["carved"] is None
        checkpoint["options"] = options
        checkpoint["domains"] = {side: asdict(x.domain(dataset["test"][side])) for side, x in dataset["train"].items()}
        if recovered:  # from the held-out file, which is about to be replaced
            checkpoints.save(folder, checkpoint)
        monitor.announce(config, method, folder, checkpoint)
        checkpoint["code"] = with_current(checkpoint["code"])
        held_out.save(folder, dataset)
        yield folder, checkpoint


def new_checkpoint(config: Config, options: Options, train: Split, inputs: str) -> Checkpoint:
    """The checkpoint of step 0, before there is any network."""
    return {
        "options": options,
        "inputs": inputs,
        "domains": {},
        "code": [],
        "classes": sorted(train["target"].class_counts()) if config.classes else [],
        "stage_one": int(config.two_stage * config.steps),
        "step": 0,
        "losses": torch.zeros(0, 2),
        "held_out_losses": {},
    }
