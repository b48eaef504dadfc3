"""Which functions a student writes, in order, and the hint that a failed check shows."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SECONDS = 20  # the time limit of one exercise's check


class Exercise(NamedTuple):
    file: str
    functions: str  # their names, with spaces between
    hint: str
    given: int = 0  # leading statements that stay
    needs: str = ""  # the earlier exercises that its check runs


PAGES = {
    "1": "1-interpolant.md",
    "2": "2-solvers.md",
    "3": "3-injections.md",
    "4": "4-scores.md",
    "5": "5-couplings.md",
}

EXERCISES = {
    "1.1": Exercise("interpolants.py", "alpha beta", "t = 0 is the source. Return (value, slope), both shaped like t."),
    "1.2": Exercise("interpolants.py", "sqrt sin2 quadratic", "The slopes need the chain rule: mind each pi and 2."),
    "1.3": Exercise(
        "interpolants.py", "interpolate",
        "The velocity is the slope of all three terms, gamma z too. Reshape t, so that each item has one time. "
        "PATHS[path] gives alpha and beta.",
        needs="1.1",
    ),
    "1.4": Exercise("interpolants.py", "losses", "Stack two mean squared errors: v to the velocity, then eta to +z."),
    "2.1": Exercise("sample.py", "euler", "Yield after every step. A grid's steps may differ, or be negative."),
    "2.2": Exercise(
        "sample.py", "heun midpoint",
        "Each takes a second slope, at a trial point and at that point's own time. The step itself starts from x.",
    ),
    "2.3": Exercise(
        "sample.py", "sde_drift", "The score is -eta / gamma. Where the diffusion is 0, gamma may be too: avoid 0 / 0."
    ),
    "2.4": Exercise(
        "sample.py", "euler_maruyama stochastic_heun",
        "The noise has variance sigma^2 dt, and diffusion(t) is half of sigma^2. Call noise(x) once a step.",
    ),
    "3.1": Exercise("interpolants.py", "perturb_source", "In stage 1 the source is gone, and the noise is not scaled."),
    "3.2": Exercise(
        "shells.py", "draw_batch", "Draw the sides, and the two noises, independently. Use noise_std on both.",
        needs="1.1 1.2 1.3 3.1",
    ),
    "3.3": Exercise(
        "train.py", "noisy_batch",
        "Perturb the source, never the target. The z that you return is the interpolant's, and 0 if there is no gamma.",
        needs="1.1 1.2 1.3 3.1",
    ),
    "3.4": Exercise(
        "sample.py", "trajectory",
        "Start where training's paths did. In reverse: no noise, and a flipped grid.",
        needs="2.1 3.1",
    ),
    "4.1": Exercise("metrics.py", "fid", "Covariances divide by n - 1. The root of a product is no product of roots."),
    "4.2": Exercise(
        "metrics.py", "matched", "One to one, not nearest neighbours; distances, not squares. Shuffle for fair ties."
    ),
    "5.1": Exercise(
        "interpolants.py", "ot_coupling",
        "Squared distances, class by class. x0[indices][i] is to meet x1[i].",
    ),
    "5.2": Exercise(
        "interpolants.py", "grouped_coupling",
        "Every source of the group is equally likely. Draw from the generator.",
    ),
    "5.3": Exercise("sample.py", "sigmoid_grid", "Rescale it to run from exactly 0 to exactly 1.", given=1),
}  # fmt: skip
