"""Translate images with a trained run (Algorithm 2).

Encode the source, add the noise that training added to it, follow the learned velocity v from t = 0 to 1, and decode.
The ODE dx = v dt (Equation 1) moves each source to one output. The SDE of Equation 12,

    dx = (v - sigma^2 / 2 * eta / gamma) dt + sigma dW,

shakes the point on the way and pulls it back along the score, -eta / gamma. The two effects cancel in
distribution, so both equations end at the same target distribution. NFE counts evaluations of the network.

    python sample.py RUN --out DIR                  the test split, ready for metrics.py
    python sample.py RUN --out DIR --input IMAGES   your own file or folder, of any size
    python sample.py RUN --out DIR --fast           at most 4 NFE, where the default takes 8
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from math import pi
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stochflow import interpolants, unet, vae

# isort: split
from stochflow import animation, checkpoints, class_labels, cli, devices, held_out, inputs, latents, outputs, tiling
from stochflow.checkpoints import Checkpoint
from stochflow.data import Domain, Images
from stochflow.latents import Codec
from stochflow.runs import load_autoencoder
from stochflow.sampling_options import given_options, make_parser, resolve_options

Field = Callable[[Tensor, Tensor], Tensor]  # (x, t) -> dx/dt, where t is a scalar
Noise = Callable[[Tensor], Tensor]  # x -> a standard normal draw of the same shape

SDE_MARGIN = 1e-3  # no diffusion this close to the ends, where 1 / gamma diverges (appendix D.3)


# Time grids and solvers, for tensors of any shape. A step goes from time t to time s, and yields the new state.


def linear_grid(steps: int) -> Tensor:
    """The steps + 1 times that cut [0, 1] into equal intervals."""
    return torch.linspace(0, 1, steps + 1)


def sigmoid_grid(steps: int, kappa: float) -> Tensor:
    """FlowEO's time grid (its Equation 4): short steps near both ends, and linear as kappa goes to 0.

    Written with sig(x) = (1 + tanh(x / 2)) / 2, so that a small kappa does not subtract nearly equal numbers.
    """
    if kappa == 0:
        return linear_grid(steps)
    bent = (kappa / 2 * (linear_grid(steps).double() - 0.5)).tanh()
    return ((bent - bent[0]) / (bent[-1] - bent[0])).float()


def euler(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """Euler's method, of first order: follow the slope at the start of the step. 1 NFE per step."""
    for t, s in pairwise(grid):
        x = x + (s - t) * v(x, t)
        yield x


def heun(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """Heun's method, of second order: average the slopes at both ends of an Euler step. 2 NFE per step."""
    for t, s in pairwise(grid):
        slope = v(x, t)
        x = x + (s - t) * (slope + v(x + (s - t) * slope, s)) / 2
        yield x


def midpoint(v: Field, x: Tensor, grid: Tensor) -> Iterator[Tensor]:
    """The midpoint method, of second order: follow the slope in the middle of an Euler step. 2 NFE per step.

    Between unpaired images, x_t shrinks towards their mean and then grows again. Slopes from the middles of the steps
    cancel the two moves, so two steps are enough, where Euler's images end too faint.
    """
    for t, s in pairwise(grid):
        x = x + (s - t) * v(x + (s - t) / 2 * v(x, t), (t + s) / 2)
        yield x


def diffusion(t: Tensor) -> Tensor:
    """The SDE's sigma^2 / 2 at time t, tapered to nothing at both ends (appendix D.3)."""
    return torch.where((t > SDE_MARGIN) & (t < 1 - SDE_MARGIN), (pi * t).sin() ** 2, 0)


def sde_drift(v: Tensor, eta: Tensor, gamma: Tensor, t: Tensor) -> Tensor:
    """The SDE's drift, which is the bracket of Equation 12, with eta = +E[z | x_t]."""
    return v - torch.where(diffusion(t) > 0, diffusion(t) / gamma, 0) * eta


def euler_maruyama(drift: Field, x: Tensor, grid: Tensor, noise: Noise = torch.randn_like) -> Iterator[Tensor]:
    """An Euler step plus noise of variance sigma^2 dt. First order in distribution. 1 NFE per step."""
    for t, s in pairwise(grid):
        kick = (2 * diffusion(t) * (s - t)).sqrt() * noise(x)
        x = x + (s - t) * drift(x, t) + kick
        yield x


def stochastic_heun(drift: Field, x: Tensor, grid: Tensor, noise: Noise = torch.randn_like) -> Iterator[Tensor]:
    """A Heun step in which the trial point and the result get the same noise. 2 NFE per step.

    The paper cites Karras et al. 2022, who add all the noise before the step. That is first order in
    distribution, and this variant is second order.
    """
    for t, s in pairwise(grid):
        kick = ((diffusion(t) + diffusion(s)) * (s - t)).sqrt() * noise(x)
        slope = drift(x, t)
        x = x + (s - t) * (slope + drift(x + (s - t) * slope + kick, s)) / 2 + kick
        yield x


ODE_SOLVERS = {"euler": euler, "heun": heun, "midpoint": midpoint}
SDE_SOLVERS = {"euler-maruyama": euler_maruyama, "stochastic-heun": stochastic_heun}


def count_nfe(name: str, steps: int) -> int:
    """How often the named solver evaluates the network in that many steps, found by running it on no points."""
    times = []

    def count(x: Tensor, t: Tensor) -> Tensor:
        times.append(t)
        return x

    solver: Callable[..., Iterator[Tensor]] = ODE_SOLVERS[name] if name in ODE_SOLVERS else SDE_SOLVERS[name]
    list(solver(count, torch.zeros(0), linear_grid(steps)))
    return len(times)


def last(states: Iterable[Tensor]) -> Tensor:
    """Run a solver to its end, and keep only its final state."""
    return deque(states, maxlen=1).pop()


# Algorithm 2.


@dataclass(frozen=True)
class Sampler:
    """How to follow a flow: the options of one translation. `choose_sampler` puts a run's own in place of these."""

    solver: str = "heun"
    steps: int = 50
    seed: int = 0
    guidance: float = 1.0  # 1 is off
    kappa: float = 0.0  # of the sigmoid time grid; 0 is the linear one
    leap: float = 0.0  # if it is not 0, the grid is (0, leap, 1) instead
    reverse: bool = False  # from the targets to the sources
    noise: float | None = None  # epsilon, on the sources; None is as in training

    @property
    def nfe(self) -> int:
        return count_nfe(self.solver, len(self.grid) - 1)

    @property
    def grid(self) -> Tensor:
        """The times at which the steps begin and end.

        Between true pairs, the first slope points at the blurred mean of all plausible partners. A leap most of the
        way there keeps that best guess, and a short last step gives it back some texture.
        """
        return torch.tensor([0, self.leap, 1]) if self.leap else sigmoid_grid(self.steps, self.kappa)

    @property
    def sides(self) -> tuple[str, str]:
        """The domain that the inputs are in, and the one that the outputs are in."""
        return ("target", "source") if self.reverse else ("source", "target")


@dataclass(frozen=True)
class Flow:
    """A trained network, with all that sampling needs to know about it. Call it to translate NumPy arrays."""

    model: interpolants.Model
    codec: Codec  # images to latents and back: each side's normalisation, and the autoencoder
    gamma: interpolants.Schedule
    source_noise: float  # as in training
    in_stage_one: bool = False  # so far it has only learned to start from noise
    sigma_scale: float = 1.0  # multiplies the paper's sigma; Equation 12 holds for any sigma
    classes: Sequence[str] = ()  # their names, if it was trained with --classes
    domains: Mapping[str, Domain] = field(default_factory=dict)  # each side's size, channels and number type
    options: Mapping[str, Any] = field(default_factory=dict)  # of its training
    step: int = 0  # that its training had reached
    period: int = 0  # the network's total stride in pixels, to which tiles align; 0 if it is not local

    def __call__(self, image: np.ndarray, *, label: str | None = None, **options: Any) -> np.ndarray:
        """Translate an array (H, W), (H, W, C) or (N, H, W, C), from the source's units into the target's.

        The keywords are the options of sample.py: solver, steps, seed, guidance, kappa, noise, fast, reverse,
        scene, nodata, any_units, and `label` for --class. A mistake raises stochflow.UserError.
        """
        flags = {name: options.pop(name, None) for name in ("scene", "nodata", "any_units")}
        sampler, label = choose_sampler(self.options, options), class_labels.find_class(label, self.classes)
        start, end = (self.domains[side] for side in sampler.sides)
        sources, names = inputs.from_array(image, start, end, flags)
        sources = class_labels.assign(sources, end.class_counts, label, sampler.seed)
        layout = tiling.choose(start, self.period, self.codec.factor, flags["scene"])
        return outputs.to_array(dict(translate_tiled(self, sampler, sources, layout)), names, np.ndim(image))


def trajectory(flow: Flow, sampler: Sampler, x0: Tensor, label: Tensor, noise: Noise) -> Iterator[Tensor]:
    """Algorithm 2 on the latents x0: the state after each step, of which the last is their translation."""
    if sampler.reverse:  # an ODE can be followed either way
        return solve(flow, sampler, x0, label, sampler.grid.flip(0), noise)
    epsilon = flow.source_noise if sampler.noise is None else sampler.noise
    x = interpolants.perturb_source(x0, noise(x0), epsilon, flow.in_stage_one)  # Algorithm 2, lines 1 to 3
    return solve(flow, sampler, x, label, sampler.grid, noise)


@torch.no_grad()
def solve(flow: Flow, sampler: Sampler, x: Tensor, label: Tensor, grid: Tensor, noise: Noise) -> Iterator[Tensor]:
    """Hand the network's ODE or SDE to the sampler's solver, starting from x, and yield the state after each step."""
    c = flow.sigma_scale  # c times sigma gives c^2 times the score's term, and c times the noise

    def fields(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        with devices.mixed_precision():  # of the network alone: the state stays float32
            return guided(flow.model, x, t, label, sampler.guidance)

    def drift(x: Tensor, t: Tensor) -> Tensor:
        v, eta = fields(x, t)
        return sde_drift(v, c**2 * eta, flow.gamma(t)[0], t)

    grid = grid.to(x.device)
    if sampler.solver in ODE_SOLVERS:
        yield from ODE_SOLVERS[sampler.solver](lambda x, t: fields(x, t)[0], x, grid)
    else:
        yield from SDE_SOLVERS[sampler.solver](drift, x, grid, lambda x: c * noise(x))


def guided(model: interpolants.Model, x: Tensor, t: Tensor, label: Tensor, w: float) -> tuple[Tensor, Tensor]:
    """v and eta under classifier-free guidance (Ho and Salimans 2022): v(no label) + w (v(label) - v(no label)).

    w = 1 is the plain conditional flow. A larger w gives outputs that are more typical of the class, and less varied.
    """
    if w == 1:
        return model(x, t, label)
    n, no_label = len(x), torch.full_like(label, interpolants.NO_LABEL)
    v, eta = model(torch.cat([x, x]), t, torch.cat([no_label, label]))  # both in one pass
    return v[:n] + w * (v[n:] - v[:n]), eta[:n] + w * (eta[n:] - eta[:n])


# From images to images.


def translate(flow: Flow, sampler: Sampler, sources: Images) -> Iterator[Images]:
    """Encode, follow the flow and decode, a batch at a time. A source's label names the class to turn it into."""
    start, end = sampler.sides
    for batch in sources.batches(devices.batch_size(sources.shape)):
        x0, label, noise = encode_batch(flow.codec, batch, flow.classes, sampler.seed, start)
        x1 = last(trajectory(flow, sampler, x0, label, noise))
        yield latents.decode_batch(flow.codec, x1, batch, flow.domains[end].dtype, end, start)


def encode_batch(
    codec: Codec, batch: Images, classes: Sequence[str], seed: int, side: str = "source"
) -> tuple[Tensor, Tensor, Noise]:
    """What a translation starts from: a batch's latents x0, its class labels, and a source of noise."""
    x0, label = latents.encode(codec, batch.pixels(), side), devices.send(class_labels.numbers(batch, classes))
    return x0, label, tiling.noise_of_places(batch, seed, codec.factor)


def translate_tiled(flow: Flow, sampler: Sampler, sources: Images, layout: tiling.Tiling) -> Iterator[tiling.Output]:
    """Translate images of any size: cut them into overlapping tiles, translate those, and join the results."""
    batches = tiling.cut(sources, layout)
    translated = ((tiles, translate(flow, sampler, tiling.as_images(tiles, sources, layout))) for tiles in batches)
    return tiling.stitch(translated, sources, layout, flow.domains[sampler.sides[1]])


# From a run folder to an output folder.


def load(run: str | Path) -> Flow:
    """The trained flow in a run folder. It needs checkpoint.pt and any autoencoder.pt, and none of the images."""
    checkpoint = checkpoints.load_for_sampling(Path(run))
    checkpoints.require_known(checkpoint["options"], {"gamma": interpolants.GAMMAS, "network": unet.NETWORKS})
    model = unet.NETWORKS[checkpoint["options"]["network"]](**checkpoint["unet"])
    model.load_state_dict(checkpoint["ema"])
    saved = load_autoencoder(Path(run), checkpoint)
    codec = latents.load_codec(checkpoint["codec"], vae.build(saved) if saved else None)
    return make_flow(devices.place(model), codec, checkpoint)


def make_flow(model: nn.Module, codec: Codec, checkpoint: Checkpoint, in_stage_one: bool = False) -> Flow:
    """The flow of a network, with the noises that the checkpoint says it was trained under."""
    options = checkpoint["options"]
    gamma = interpolants.make_gamma(options["gamma"], options["gamma_scale"])
    # The paper's sigma suits a = 1. Under a smaller gamma it would shake points out of where the score was learned.
    sigma_scale = min(options["gamma_scale"], 1)
    local = isinstance(codec.vae, vae.LinearAutoencoder | None)  # a deep autoencoder's attention is global
    return Flow(
        model, codec, gamma, options["source_noise"], in_stage_one, sigma_scale, classes=checkpoint["classes"],
        domains=checkpoints.domains(checkpoint), options=options, step=checkpoint["step"],
        period=codec.factor * getattr(model, "period", 0) if local else 0,
    )  # fmt: skip


def choose_sampler(trained: Mapping[str, Any], given: Mapping[str, Any]) -> Sampler:
    """The options that were `given`, and for the rest the solver, steps and noise that the run was `trained` for."""
    return Sampler(**resolve_options(trained, given, solver_names(), SDE_SOLVERS))


def solver_names() -> list[str]:
    return [*ODE_SOLVERS, *SDE_SOLVERS]


def film(path: Path, flow: Flow, sampler: Sampler, sources: Images) -> None:
    """Save a GIF of the first few sources on their way, which decodes every state and not just the last."""
    batch = sources.first(animation.COLUMNS)
    x0, label, noise = encode_batch(flow.codec, batch, flow.classes, sampler.seed, sampler.sides[0])
    states = [x0, *trajectory(flow, sampler, x0, label, noise)]
    domains = {side: flow.domains[side] for side in sampler.sides}
    animation.draw(path, flow.codec, domains, states, sampler.grid, batch)


def main(argv: Sequence[str]) -> None:
    args = make_parser(__doc__, solver_names()).parse_args(argv)
    outputs.check(args.out, args.input)
    flow = load(args.run)
    sampler = choose_sampler(flow.options, given_options(args))
    start, end = (flow.domains[side] for side in sampler.sides)
    label = class_labels.find_class(args.label, flow.classes)
    record = asdict(sampler) | {"method": "flow", "nfe": sampler.nfe, "class": label, "training_step": flow.step}
    if args.input:
        sources = inputs.from_files(args.input, start, end, vars(args))
        sources = class_labels.assign(sources, end.class_counts, label, sampler.seed)
        layout = tiling.choose(start, flow.period, flow.codec.factor, args.scene)
        outputs.write_files(args.out, args.run, record, sources, translate_tiled(flow, sampler, sources, layout), end)
    else:
        name = record["split"] = args.split or "test"
        split = held_out.load_for_sampling(args.run, name, label, sampler.reverse, args.keep_duplicates)
        sources, layout = class_labels.assign_to_split(split, label, sampler.seed), tiling.ONE_PIECE
        outputs.write_split(args.out, args.run, record, sources, translate(flow, sampler, sources), end, split)
    if args.animate:
        film(args.out / outputs.FILM, flow, sampler, tiling.first_tiles(sources, layout))


if __name__ == "__main__":
    cli.run(main)
