"""From a trained network to translated images (Algorithm 2).

Encode the source, add the noise that training added to it, follow the learned field from t = 0 to 1, and decode.
`sample.py` is the command that does so.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import autoencoders
import data
import devices
import guidance
import latents
import runs
import solvers
import stopwatch
from cli import UserError
from data import Images
from files.storage import seed_from
from interpolants import Schedule, make_gamma, perturb_source
from latents import Codec
from unet import UNet

Move = Callable[[Tensor, Tensor, solvers.Noise], Tensor]  # (x0, label, noise) -> x1, in the flow's space


@dataclass(frozen=True)
class Flow:
    """A trained model, with all that sampling needs to know about it."""

    model: UNet
    codec: Codec
    gamma: Schedule
    source_noise: float  # epsilon
    classes: Sequence[str] = ()
    stage_one: bool = False  # so far it has only learned to start from noise
    sigma_scale: float = 1.0  # multiplies the paper's sigma_t; Equation 12 holds for any sigma


@dataclass(frozen=True)
class Sampler:
    solver: str = "heun"
    steps: int = 50
    seed: int = 0
    guidance: float = 1.0
    kappa: float = 0.0  # of the sigmoid time grid; 0 is the linear one
    reverse: bool = False

    @property
    def nfe(self) -> int:
        return solvers.evaluations(self.solver, self.steps)

    @property
    def sides(self) -> tuple[str, str]:
        return ("target", "source") if self.reverse else ("source", "target")


@torch.no_grad()
def follow(
    flow: Flow, sampler: Sampler, x: Tensor, label: Tensor, grid: Tensor, noise: solvers.Noise
) -> Iterator[Tensor]:
    """Solve the ODE or the SDE over a grid of times, and yield the state after each step."""

    def fields(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return guidance.guided(flow.model, x, t, label, sampler.guidance)

    def drift(x: Tensor, t: Tensor) -> Tensor:
        v, eta = fields(x, t)
        return solvers.sde_drift(v, flow.sigma_scale**2 * eta, flow.gamma(t)[0], t)

    grid = grid.to(x.device)
    with devices.mixed_precision():  # of the network alone: the state stays float32
        if sampler.solver in solvers.ODE_SOLVERS:
            yield from solvers.ODE_SOLVERS[sampler.solver](lambda x, t: fields(x, t)[0], x, grid)
        else:
            yield from solvers.SDE_SOLVERS[sampler.solver](drift, x, grid, lambda x: flow.sigma_scale * noise(x))


def path(flow: Flow, sampler: Sampler, x0: Tensor, label: Tensor, noise: solvers.Noise) -> Iterator[Tensor]:
    """Algorithm 2, in the flow's own space."""
    grid = solvers.sigmoid_grid(sampler.steps, sampler.kappa)
    if sampler.reverse:  # an ODE can be followed either way
        return follow(flow, sampler, x0, label, grid.flip(0), noise)
    x = perturb_source(x0, noise(x0), flow.source_noise, flow.stage_one)  # lines 1 to 3
    return follow(flow, sampler, x, label, grid, noise)


def last(states: Iterator[Tensor]) -> Tensor:
    return deque(states, maxlen=1).pop()


def transport(flow: Flow, sampler: Sampler, x0: Tensor, label: Tensor, noise: solvers.Noise) -> Tensor:
    return last(path(flow, sampler, x0, label, noise))


def noise_for(names: Sequence[str], seed: int) -> solvers.Noise:
    """Each image draws from a generator of its own, so its result does not depend on its batch or the device."""
    generators = [torch.Generator().manual_seed(seed_from(seed, name)) for name in names]
    return lambda x: devices.send(torch.stack([torch.randn(x.shape[1:], generator=g) for g in generators]))


def carry(
    codec: Codec,
    source: Images,
    dtype: str,
    move: Move,
    seed: int,
    classes: Sequence[str] = (),
    sides: tuple[str, str] = ("source", "target"),
) -> Iterator[Images]:
    """Encode, move and decode, a batch at a time. A source's label is the class to turn it into."""
    for batch in source.batches(devices.batch_size(source.shape)):
        pixels, label = batch.pixels(), devices.send(guidance.numbers(batch, classes))
        with stopwatch.lap("translating"):
            x1 = move(latents.encode(codec, pixels, sides[0]), label, noise_for(batch.names, seed))
            pixels = latents.decode(codec, x1, source.shape[1:], sides[1])
        yield data.in_memory(pixels, batch.names, dtype)


def translate(flow: Flow, source: Images, dtype: str, sampler: Sampler) -> Iterator[Images]:
    """Batches in the target's units and number type."""
    move = partial(transport, flow, sampler)
    return carry(flow.codec, source, dtype, move, sampler.seed, flow.classes, sampler.sides)


def make_flow(model: UNet, codec: Codec, checkpoint: runs.Plain, stage_one: bool = False) -> Flow:
    options = checkpoint["options"]
    # The paper's sigma suits a = 1. Under a smaller gamma it would shake points out of where the score was learned.
    a = options["gamma_scale"]
    gamma = make_gamma(options["gamma"], a)
    return Flow(model, codec, gamma, options["source_noise"], checkpoint["classes"], stage_one, sigma_scale=min(a, 1))


def load_flow(run: Path, checkpoint: runs.Plain) -> Flow:
    if checkpoint["options"]["method"] != "flow":
        raise UserError(f"{run} belongs to a baseline, whose own command samples it.")
    if checkpoint["step"] <= checkpoint["stage_one"]:
        raise UserError(f"{run} is still in stage 1, and has seen no source image. Run its training command again.")
    model, autoencoder = UNet(**checkpoint["unet"]), runs.load_autoencoder(run, checkpoint["options"])
    model.load_state_dict(checkpoint["ema"])
    codec = latents.from_plain(checkpoint["codec"], autoencoders.build(autoencoder) if autoencoder else None)
    return make_flow(devices.place(model), codec, checkpoint)
