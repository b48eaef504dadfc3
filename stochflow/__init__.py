"""Learn to turn one collection of images into another, with flow matching and stochastic injections.

    image = stochflow.read_image("field.tif")   # (H, W, C) in the file's own units
    flow = stochflow.load("runs/mine")          # a folder that train.py wrote
    translated = flow(image)                    # in the target's units

The method is in seven scripts, which import as stochflow.train, stochflow.sample and so on. The other modules of this
package support them, and never import them.
"""

from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["UserError", "load", "read_image"]
__version__ = "0.3.0"

# A wheel has the seven scripts inside this folder. In a clone they lie beside it.
if not Path(__path__[0], "train.py").exists():
    __path__.append(str(Path(__path__[0]).parent))

if TYPE_CHECKING:  # which does not follow __path__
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


def load(run: str | Path) -> "sample.Flow":
    """The trained flow in a run folder. Call it on a NumPy array to translate that; `help(flow)` lists the options."""
    from stochflow import sample

    return sample.load(run)
