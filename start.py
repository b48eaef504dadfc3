"""Before the flow's first step: find the run's folder, then resume what is there or begin anew."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import latents
import monitor
import runs
import tasks
import train_vae
import unet
from config import Config
from data import Dataset, Split
from storage import digest


def settle(config: Config, train: Split) -> Config:
    """Fill in the options that depend on the data."""
    targets = train["target"]
    steps = config.epochs * config.steps_per_epoch(len(targets)) if config.epochs else config.steps
    return replace(config, size=targets.pixels.shape[-1], steps=steps)


@contextmanager
def open_run(config: Config, dataset: Dataset, vae_file: runs.Plain | None) -> Iterator[tuple[Path, runs.Plain]]:
    """The run's folder, held for this process, and its checkpoint."""
    # Files count by their contents, not by their paths: they may move between two calls.
    options = asdict(config) | ({"vae": "file"} if vae_file else {})
    inputs = digest([(images.origin, images.names) for images in dataset["train"].values()], vae_file)
    defaults = asdict(tasks.configure({"data": config.data}))
    run = Path(config.out) if config.out else runs.default_folder(options, defaults, inputs)
    with runs.claim(run, options, inputs) as checkpoint:
        stage_one = checkpoint["stage_one"] if checkpoint else int(config.two_stage * config.steps)
        monitor.announce(config, run, stage_one)
        if checkpoint is None:
            checkpoint = begin(config, dataset["train"], vae_file, run)
        runs.save_held_out(run, {n: {side: asdict(x) for side, x in dataset[n].items()} for n in ("val", "test")})
        yield run, checkpoint | {"options": options, "inputs": inputs, "stage_one": stage_one}


def begin(config: Config, train: Split, vae_file: runs.Plain | None, run: Path) -> runs.Plain:
    """Fit the normalisation and the autoencoder, and return the checkpoint of step 0."""
    codec, device = latents.pixel_codec(train), runs.pick_device()
    if config.vae != "none":
        autoencoder = train_vae.obtain(config, train, codec, device, vae_file)
        runs.save_autoencoder(run, autoencoder)
        codec = latents.with_autoencoder(codec, latents.build_autoencoder(autoencoder, device), train)
    _, channels, side, _ = latents.encode(codec, train["target"].pixels[:1], "target").shape
    shape = unet.architecture(channels, side, config.width)
    return {"codec": latents.to_plain(codec), "unet": shape, "step": 0, "losses": [], "held_out_losses": {}}
