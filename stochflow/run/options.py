"""A run's options from flags or keywords, into a checkpoint, and out of it again. config.py lists them."""

import tempfile
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from stochflow import UserError, cli, devices, tasks
from stochflow.config import ARRAYS, Config
from stochflow.run import AUTOENCODER, Run, autoencoders, held_out
from stochflow.run.checkpoints import Options
from stochflow.tasks import folder, splits
from stochflow.tasks.arrays import Arrays

# How --help groups the flags: the usual ones first, and then each section from the field that begins it.
USUAL, USUAL_OPTIONS = "what most runs need", ("data", "out", "size", "patch", "paired", "two_stage", "steps", "epochs")
SECTIONS = {
    "root": "the images", "two_stage": "the method", "vae": "the autoencoder", "init": "training",
    "path": "for forks, which add choices (docs/forking.md)",
}  # fmt: skip
FOR_FILES = {"data", "root", "classes", "swap", "channel_files", "pages", "headers"}  # these mean nothing for arrays

Choices = Mapping[str, Collection[str]]  # an option -> the names that it may take


def training_flags(choices: Choices, without: Container[str] = ()) -> cli.Flags:
    flags = cli.flags_of(Config)
    flags["data"]["help"] = flags["data"]["help"].format(tasks=", ".join(tasks.TASKS))
    for name, known in choices.items():
        flags[name]["choices"] = list(known)
    return {name: flag for name, flag in flags.items() if name not in without}


def make_parser(description: str | None, choices: Choices, without: Container[str] = ()) -> cli.Parser:
    """The flags of train.py, less the options named in `without`."""
    parser, flags = cli.Parser(description), training_flags(choices, without)
    groups = {title: parser.add_argument_group(title) for title in (USUAL, *SECTIONS.values())}
    section = USUAL
    for name in (field.name for field in fields(Config)):
        section = SECTIONS.get(name, section)
        if name in flags:
            cli.add_flags(groups[USUAL if name in USUAL_OPTIONS else section], {name: flags[name]})
    return parser


@contextmanager
def for_arrays(
    sources: Any, targets: Any, keywords: Mapping[str, Any], choices: Choices
) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The flags and the arrays of a call of stochflow.fit. Without `out`, the run gets a temporary folder.

    The caller's random numbers and gradient mode neither affect the training nor are affected by it.
    """
    keywords, own_flags = dict(keywords), {"channels_first": {"action": "store_true"}, "labels": {}, "groups": {}}
    device = devices.pick()
    gpus = [] if device.type == "cpu" else [device]
    with (
        cli.python_call(),
        tempfile.TemporaryDirectory() as scratch,
        torch.random.fork_rng(gpus, device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if torch.get_default_dtype() != torch.float32:
            raise UserError("training needs torch's default number type to be float32. See torch.set_default_dtype.")
        for name in (name for name in ("out", "init", "vae") if keywords.get(name) is not None):
            if not isinstance(keywords[name], str | Path):
                raise UserError(f"{name} needs a path. To start from a flow, save it first.")
            keywords[name] = (
                Path(keywords[name]).expanduser() if str(keywords[name]).startswith("~") else keywords[name]
            )
        labels, groups = keywords.pop("labels", None), keywords.pop("groups", None)
        flags = cli.checked(keywords, training_flags(choices, without=FOR_FILES) | own_flags)
        if flags.get("split_by", "image") != "image":
            raise UserError("arrays have no paths for split_by to match. Give `groups`.")
        arrays = Arrays(sources, targets, labels, groups, flags.pop("channels_first", None), "out" not in flags)
        yield {"data": ARRAYS, "out": scratch, "classes": labels is not None} | flags, arrays


def to_store(config: Config, method: str) -> Options:
    """The options as a checkpoint keeps them. An autoencoder's file counts by its contents, not by its path."""
    options: Options = asdict(config) | {"method": method, "invert": bool(config.invert)}
    if config.vae not in autoencoders.NAMES:
        options["vae"] = "file"
    for name in ("root", "init", "data") if is_folder(config) else ("root", "init"):
        options[name] = options[name] and str(Path(options[name]).resolve())
    return options


def is_folder(config: Config) -> bool:
    return config.data != ARRAYS and config.data not in tasks.TASKS


def stored_config(run: Run, flags: Mapping[str, Any] = {}) -> Config:
    """A run's own options under any flags, with which its data load as they did in training."""
    stored = {name: value for name, value in run.options.items() if name != "method"}
    if stored["vae"] == "file":
        stored["vae"] = str(run.folder / AUTOENCODER)
    config = tasks.configure(flags, stored=stored)
    return config if stored["carved"] is not None else replace(config, carved=recover_carved(run.folder, config))


def recover_carved(run: Path, config: Config) -> tuple[str, ...]:
    """A run of format 1 always took its validation images from the training folders, and perhaps its test images."""
    carved, root = ["valA", "valB"], Path(config.data)
    if is_folder(config) and root.is_dir() and (run / held_out.FILE).exists():
        train = folder.list_split(root, "train", config, folder.find_recipes(root, config), {})
        stored, letters = held_out.load(run, "test"), folder.letters(config)
        with suppress(UserError):  # too few images to have given a test split too
            unit = splits.by_name if config.paired else splits.alone
            test = splits.hold_out(train, {"val": tuple(train), "test": tuple(train)}, unit)["test"]
            carved += [f"test{letters[s]}" for s in train if stored[s].names == [item.name for item in test[s]]]
    return tuple(carved)
