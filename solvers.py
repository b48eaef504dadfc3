"""Given the velocity, how do we follow it from t = 0 to t = 1?

The ODE dx = v dt (Equation 1) moves each source point to one output. The SDE of Equation 12,

    dx = (v - sigma^2 / 2 * eta / gamma) dt + sigma dW,

shakes the point on the way and pulls it back along the score, -eta / gamma. The two effects cancel in
distribution, so both equations end at the same target distribution.

Each solver yields the state after every step. NFE counts evaluations of the network.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import pi

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]  # (x, t) -> dx/dt, where t is a scalar
Noise = Callable[[Tensor], Tensor]  # x -> a standard normal draw of the same shape

SDE_MARGIN = 1e-3  # no diffusion this close to the ends, where 1 / gamma diverges (appendix D.3)


def linear_grid(steps: int) -> Tensor:
    """The steps + 1 times that cut [0, 1] into equal intervals."""
    return torch.linspace(0, 1, steps + 1)


def sigmoid_grid(steps: int, kappa: float) -> Tensor:
    """FlowEO's Equation 4: short steps near both ends. As kappa goes to 0, it becomes the linear grid.

    Written with sig(x) = (1 + tanh(x / 2)) / 2, so that a small kappa does not subtract nearly equal numbers.
    """
    if kappa == 0:
        return linear_grid(steps)
    bent = (kappa / 2 * (linear_grid(steps).double() - 0.5)).tanh()
    return ((bent - bent[0]) / (bent[-1] - bent[0])).float()


def euler(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """First order: follow the slope at the start of the step. 1 NFE per step."""
    for t, s in pairwise(grid):
        x = x + (s - t) * v(x, t)
        yield x


def heun(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """Second order: average the slopes at both ends of an Euler step. 2 NFE per step."""
    for t, s in pairwise(grid):
        slope = v(x, t)
        x = x + (s - t) * (slope + v(x + (s - t) * slope, s)) / 2
        yield x


def midpoint(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """Second order: follow the slope in the middle of an Euler step. 2 NFE per step.

    Between unpaired images, x_t shrinks towards their mean and then grows again. Slopes from the middles of the steps
    cancel the two moves, so two steps are enough, where Euler's images end too faint.
    """
    for t, s in pairwise(grid):
        x = x + (s - t) * v(x + (s - t) / 2 * v(x, t), (t + s) / 2)
        yield x


def diffusion(t: Tensor) -> Tensor:
    """sigma^2 / 2, tapered to nothing at both ends (appendix D.3)."""
    return torch.where((t > SDE_MARGIN) & (t < 1 - SDE_MARGIN), (pi * t).sin() ** 2, 0)


def sde_drift(v: Tensor, eta: Tensor, gamma: Tensor, t: Tensor) -> Tensor:
    """The bracket of Equation 12, with eta = +E[z | x_t]."""
    return v - torch.where(diffusion(t) > 0, diffusion(t) / gamma, 0) * eta


def euler_maruyama(drift: Field, x: Tensor, grid: Tensor, noise: Noise = torch.randn_like) -> Iterator[Tensor]:
    """An Euler step plus noise of variance sigma^2 dt. First order in distribution. 1 NFE per step."""
    for t, s in pairwise(grid):
        kick = (2 * diffusion(t) * (s - t)).sqrt() * noise(x)
        x = x + (s - t) * drift(x, t) + kick
        yield x


def stochastic_heun(drift: Field, x: Tensor, grid: Tensor, noise: Noise = torch.randn_like) -> Iterator[Tensor]:
    """A Heun step in which the trial point and the result get the same noise. 2 NFE per step.

    The paper does not spell its variant out. This one is second order in distribution; adding all the
    noise before the step would be first order.
    """
    for t, s in pairwise(grid):
        kick = ((diffusion(t) + diffusion(s)) * (s - t)).sqrt() * noise(x)
        slope = drift(x, t)
        x = x + (s - t) * (slope + drift(x + (s - t) * slope + kick, s)) / 2 + kick
        yield x


ODE_SOLVERS = {"euler": euler, "heun": heun, "midpoint": midpoint}
SDE_SOLVERS = {"euler-maruyama": euler_maruyama, "stochastic-heun": stochastic_heun}


def evaluations(name: str, steps: int) -> int:
    """The NFE of a solver, counted by running it on no points at all."""
    times = []

    def count(x: Tensor, t: Tensor) -> Tensor:
        times.append(t)
        return x

    solver: Callable[..., Iterator[Tensor]] = ODE_SOLVERS[name] if name in ODE_SOLVERS else SDE_SOLVERS[name]
    list(solver(count, torch.zeros(0), linear_grid(steps)))
    return len(times)
