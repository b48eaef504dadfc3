"""Learn to turn one collection of images into another, with flow matching and stochastic injections.

    flow = stochflow.fit(sources, targets)         # two arrays of images; or stochflow.load("runs/mine")
    translated = flow(images)                      # in the targets' units
    flow.save("runs/mine")
    scores = stochflow.score(translated, targets, sources=images)

The method is in seven scripts, which import as stochflow.train, stochflow.sample and so on. The rest supports them:

    formats/   one file, to an array and back          tasks/       the built-in datasets, and the splits
    data/      sets of images, and the checks on them  run/         a run's folder and its checkpoint
    survey     reads every image once, before work     translate/   new inputs, tiles and the output folder
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

__all__ = ["UserError", "fit", "load", "read_image", "score"]
__version__ = "0.3.0"

# A wheel has the seven scripts inside this folder. In a clone they lie beside it.
if not Path(__path__[0], "train.py").exists():
    __path__.append(str(Path(__path__[0]).parent))

if TYPE_CHECKING:  # a type checker does not follow __path__
    import numpy as np

    import interpolants as interpolants
    import metrics as metrics
    import sample as sample
    import shells as shells
    import train as train
    import unet as unet
    import vae as vae


class UserError(ValueError):
    """A problem that the user can mend. Anything else is a bug, and keeps its traceback."""


def read_image(path: str | Path, pages: str | None = None) -> "np.ndarray":
    """A file's image (H, W, C) or stack (N, H, W, C), in its own units. One with no-data is floats, with NaN there.

    `pages` is "bands" or "slices": what the pages of a TIFF or the planes of a cube are, where the file does not say.
    """
    from stochflow import formats

    return formats.with_nan(formats.decode(Path(path), pages))


def load(run: str | Path) -> "sample.TrainedFlow":
    """The trained flow in a run folder. Call it on images to translate them; `help(flow)` lists the options."""
    from stochflow import cli, sample

    with cli.python_call():
        return sample.load(run)


def fit(sources: Any, targets: Any, **options: Any) -> "sample.TrainedFlow":
    """Train a flow from the sources to the targets, with the checks and splits that train.py gives a folder.

    Each is an array or a tensor, (N, H, W, C), (N, C, H, W) or (N, H, W), or a list of images of any sizes. The options
    are train.py's flags, as in `two_stage=0.5`. With `out`, the run is kept in that folder, and the same call resumes.
    Three more options describe the arrays:

        labels            the class of each target
        groups            a patient or plate for each source, and one for each target. A group stays in one split.
        channels_first    True or False, where the shape does not show which axis holds the channels
    """
    from stochflow import sample, train
    from stochflow.run import options as run_options

    with run_options.for_arrays(sources, targets, options, train.CHOICES) as (flags, arrays):
        flow = sample.load(train.train(flags, arrays))
        if options.get("out") is None:
            flow.run.keep_in_memory()  # its temporary folder is about to go
    return flow


def score(generated: Any, targets: Any, sources: Any = None, truths: Any = None, **options: Any) -> dict[str, Any]:
    """The scores of generated images against real targets, under the keys of `metrics.py --json`.

    The images are given as to `fit`. `sources` and `truths` are the input and the right answer of each generated image.
    The options are `inception` ("standard" or "torchvision"), `nodata` and `channels_first`.
    """
    from stochflow import cli, metrics
    from stochflow.scores import features, sets, tables

    with cli.python_call():
        chosen = sets.ScoreOptions(**cli.checked(options, cli.flags_of(sets.ScoreOptions, without={"pages"})))
        images = sets.from_arrays(
            {"generated": generated, "target": targets, "source": sources, "truth": truths}, chosen
        )
        scores = metrics.score_sets(images, features.feature_extractor(chosen.inception))
    return scores | tables.weights_used(chosen.inception)
