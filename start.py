"""Before the flow's first step: find the run's folder, then resume what is there or begin anew."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

import autoencoders
import latents
import monitor
import processes
import runs
import tasks
import unet
from autoencoders import Start
from cli import UserError
from config import Config
from data import Dataset, Split
from files import held_out
from files.storage import digest
from latents import Codec
from scales import fit_scale


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    checkpoint: runs.Plain
    codec: Codec
    dataset: Dataset


def settle(config: Config, train: Split) -> Config:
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


@contextmanager
def open_run(config: Config, method: str = "flow", signed: bool = False) -> Iterator[Run]:
    """The first process holds the run's folder and prepares it. The others get what it finds there.

    Images are standardised, unless the method or its autoencoder wants them `signed`: black at -1 and white at 1.
    """
    processes.check_batch(config.batch, config.accumulate)
    with ExitStack() as held:
        start = processes.on_first(lambda: autoencoders.find(config.vae))
        signed, dataset = signed or bool(start and start.published), tasks.load(config)
        config = settle(config, dataset["train"])
        found = processes.on_first(lambda: held.enter_context(prepare(config, method, dataset, start, signed)))
        folder, checkpoint, autoencoder, origins = found
        if origins != [images.origin() for images in dataset["train"].values()]:
            raise UserError("this machine's training images differ from the first machine's.")
        codec = latents.from_plain(checkpoint["codec"], autoencoder and autoencoders.build(autoencoder))
        yield Run(folder, config, checkpoint, codec, dataset)


@contextmanager
def prepare(
    config: Config, method: str, dataset: Dataset, start: Start | None, signed: bool
) -> Iterator[tuple[Path, runs.Plain, runs.Plain | None, list[str]]]:
    # Files count by their contents, not by their paths: they may move between two calls.
    options = asdict(config) | {"method": method} | ({} if config.vae in autoencoders.NAMES else {"vae": "file"})
    options |= {"root": config.root and str(Path(config.root).resolve())}
    options |= {} if config.data in tasks.TASKS else {"data": str(Path(config.data).resolve())}
    origins = [images.origin() for images in dataset["train"].values()]
    inputs = digest(origins, start and (start.state, start.finished))
    defaults = asdict(tasks.configure({"data": config.data})) | {"method": "flow"}
    folder = Path(config.out) if config.out else runs.default_folder(options, defaults, inputs)
    with runs.claim(folder, options, inputs) as checkpoint:
        stage_one = checkpoint["stage_one"] if checkpoint else int(config.two_stage * config.steps)
        monitor.announce(config, method, folder, stage_one)
        checkpoint = checkpoint or begin(config, dataset["train"], start, signed, folder)
        held_out.save(folder, dataset)
        checkpoint |= {"options": options, "inputs": inputs, "stage_one": stage_one}
        yield folder, checkpoint, runs.load_autoencoder(folder, options), origins


def begin(config: Config, train: Split, start: Start | None, signed: bool, folder: Path) -> runs.Plain:
    """Fit the normalisation and the autoencoder, and return the checkpoint of step 0."""
    channels, vae = autoencoders.channels_for(start, train), None
    fixed = {side: x.recipe.span or x.black_white for side, x in train.items()} if signed else {}
    scales = {side: fit_scale(images.summary, fixed.get(side)) for side, images in train.items()}
    if start:
        saved = autoencoders.obtain(start, config, train, scales)
        runs.save_autoencoder(folder, saved)
        vae = autoencoders.build(saved)
    codec = latents.make_codec(scales, channels, vae, train)
    _, channels, side, _ = latents.encode(codec, train["target"].first(1).pixels(), "target").shape
    targets = train["target"]
    classes = sorted({targets.labels[name] for name in targets.names}) if config.classes else []
    shape = unet.architecture(channels, config.cropped(side), config.width) | {"classes": len(classes)}
    history = {"step": 0, "losses": torch.zeros(0, 2), "held_out_losses": {}}
    return {"codec": latents.to_plain(codec), "unet": shape, "classes": classes} | history
