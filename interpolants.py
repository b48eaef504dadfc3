"""Which velocity carries one distribution onto another? Draw paths between them and average their slopes.

A source point x0 and a target point x1 are joined by the interpolant

    x_t = alpha_t x0 + beta_t x1 + gamma_t z,    z ~ N(0, I),    0 <= t <= 1.

A network regressed on the slope of that path learns v(x, t) = E[dx_t/dt | x_t = x], and following v from
t = 0 to 1 turns sources into targets. With few samples in many dimensions the paths cover almost none of the
space, so the paper thickens them with three stochastic injections:

1. two-stage training: begin with pure noise in place of the source;
2. source noise: jitter x0;
3. interpolant noise: gamma_t z, which vanishes at both ends.

Equation numbers are those of "Three Forms of Stochastic Injection" (arXiv 2510.06634).
"""

from collections.abc import Callable
from math import pi

import torch
from torch import Tensor

Schedule = Callable[[Tensor], tuple[Tensor, Tensor]]  # t -> (a coefficient, its derivative)
Model = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # (x_t, t, label) -> (v, eta)

T_MARGIN = 1e-3  # training times stay this far from the ends, where the slope of `sqrt` is infinite


def alpha(t: Tensor) -> tuple[Tensor, Tensor]:
    return 1 - t, -torch.ones_like(t)


def beta(t: Tensor) -> tuple[Tensor, Tensor]:
    return t, torch.ones_like(t)


# The three shapes of gamma in Equation 13, at scale a = 1.


def sqrt(t: Tensor) -> tuple[Tensor, Tensor]:
    root = (2 * t * (1 - t)).sqrt()
    return root, (1 - 2 * t) / root


def sin2(t: Tensor) -> tuple[Tensor, Tensor]:
    return (pi * t).sin() ** 2, pi * (2 * pi * t).sin()


def quadratic(t: Tensor) -> tuple[Tensor, Tensor]:
    return t * (1 - t), 1 - 2 * t


GAMMAS: dict[str, Schedule] = {"sin2": sin2, "sqrt": sqrt, "quadratic": quadratic}


def make_gamma(name: str, a: float) -> Schedule:
    """The named shape at scale a. With a = 0 the paths are the straight lines of standard flow matching."""

    def gamma(t: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = GAMMAS[name](t)
        return a * value, a * slope

    return gamma


def draw_times(x: Tensor, early: bool = False) -> Tensor:
    """One time for each item of the batch x: uniform, as in both papers, or mostly early.

    The best v is the same either way. But between true pairs, x_t soon gives x1 away, so only the first moments
    teach the network to translate, and a small one should spend its effort there.
    """
    t = torch.empty(len(x), device=x.device).uniform_(T_MARGIN, 1 - T_MARGIN)
    return (t**8).clamp(min=T_MARGIN) if early else t


def perturb_source(x0: Tensor, z: Tensor, noise: float, stage_one: bool = False) -> Tensor:
    """Injections 1 and 2. The target is never perturbed: the flow would learn to end on noisy targets."""
    return z if stage_one else x0 + noise * z  # Equations 4 and 6


def interpolate(x0: Tensor, x1: Tensor, z: Tensor, t: Tensor, gamma: Schedule) -> tuple[Tensor, Tensor]:
    """Injection 3: the point x_t on the noisy path from x0 to x1, and the path's velocity there."""
    t = t.reshape(-1, *[1] * (x0.ndim - 1))  # (B,) -> (B, 1, ...), one time for all of an item
    (a, a_dot), (b, b_dot), (g, g_dot) = alpha(t), beta(t), gamma(t)
    x_t = a * x0 + b * x1 + g * z  # Equation 8
    velocity = a_dot * x0 + b_dot * x1 + g_dot * z  # Algorithm 1, line 19 (line 7 lacks the dot on beta)
    return x_t, velocity
