"""Translate images with a trained run (Algorithm 2).

Encode the source, add the noise that training added to it, follow the learned field from t = 0 to 1, and decode.

    python sample.py RUN --out DIR                  the test split, ready for metrics.py
    python sample.py RUN --out DIR --input IMAGES   your own file or folder
"""

import argparse
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import cli
import data
import latents
import loop
import outputs
import pictures
import runs
import solvers
from cli import UserError, note
from config import COUNT, number
from data import Images, Split
from interpolants import Schedule, make_gamma, perturb_source
from latents import Codec
from storage import seed_from
from unet import UNet


@dataclass(frozen=True)
class Flow:
    """A trained model, with all that sampling needs to know about it."""

    model: UNet
    codec: Codec
    gamma: Schedule
    source_noise: float  # epsilon
    stage_one: bool = False  # so far it has only learned to start from noise
    sigma_scale: float = 1.0  # multiplies the paper's sigma_t; Equation 12 holds for any sigma

    @property
    def device(self) -> torch.device:
        return self.model.stem.weight.device


@dataclass(frozen=True)
class Sampler:
    solver: str = "heun"
    steps: int = 50
    seed: int = 0

    @property
    def nfe(self) -> int:
        return self.steps * (2 if self.solver.endswith("heun") else 1)


@torch.no_grad()
def transport(flow: Flow, x0: Tensor, sampler: Sampler, noise: solvers.Noise) -> Tensor:
    """Algorithm 2, in the flow's own space."""

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return flow.model(x, t)[0]

    def drift(x: Tensor, t: Tensor) -> Tensor:
        v, eta = flow.model(x, t)
        return solvers.sde_drift(v, flow.sigma_scale**2 * eta, flow.gamma(t)[0], t)

    x = perturb_source(x0, noise(x0), flow.source_noise, flow.stage_one)  # lines 1 to 3
    grid = solvers.linear_grid(sampler.steps).to(x.device)
    if sampler.solver in solvers.ODE_SOLVERS:
        states = solvers.ODE_SOLVERS[sampler.solver](velocity, x, grid)
    else:
        states = solvers.SDE_SOLVERS[sampler.solver](drift, x, grid, lambda x: flow.sigma_scale * noise(x))
    return deque(states, maxlen=1).pop()  # the last state


def noise_for(names: Sequence[str], seed: int) -> solvers.Noise:
    """Each image draws from a generator of its own, so its result does not depend on its batch or the device."""
    generators = [torch.Generator().manual_seed(seed_from(seed, name)) for name in names]
    return lambda x: torch.stack([torch.randn(x.shape[1:], generator=g) for g in generators]).to(x.device)


def translate(flow: Flow, source: Images, dtype: str, sampler: Sampler, bar: tqdm | None = None) -> Images:
    """From images in the source's units to images in the target's, whose number type is `dtype`."""
    batch, generated = latents.batch_size(source.pixels), []
    for i in range(0, len(source), batch):
        x0 = latents.encode(flow.codec, source.pixels[i : i + batch], "source").to(flow.device)
        x1 = transport(flow, x0, sampler, noise_for(source.names[i : i + batch], sampler.seed))
        generated.append(latents.decode(flow.codec, x1, *source.pixels.shape[2:]))
        if bar is not None:
            bar.update(len(x0))
    return Images(torch.cat(generated), source.names, dtype)


def load_flow(run: Path, checkpoint: runs.Plain) -> Flow:
    options, device = checkpoint["options"], runs.pick_device()
    model = UNet(**checkpoint["unet"])
    model.load_state_dict(checkpoint["ema"])
    loop.place(model, device)
    codec = latents.from_plain(checkpoint["codec"], runs.load_autoencoder(run, options), device)
    # The paper's sigma suits a = 1. Under a smaller gamma it would shake points out of where the score was learned.
    a = options["gamma_scale"]
    return Flow(model, codec, make_gamma(options["gamma"], a), options["source_noise"], sigma_scale=min(a, 1))


def held_out(run: Path, name: str) -> Split:
    return {side: Images(**images) for side, images in runs.load_held_out(run)[name].items()}


def without_duplicates(split: Split) -> Split:
    unseen = {side: images.unseen() for side, images in split.items()}
    if not all(unseen.values()):
        raise UserError(
            "all the held-out images of one side are training images too. Use --input or --keep-duplicates."
        )
    if count := len(split["source"].duplicates) + len(split["target"].duplicates):
        note(f"Leaving out {count} images that duplicate a training image. --keep-duplicates keeps them.")
    return unseen


def read_inputs(path: Path, like: Images) -> list[Images]:
    sources = data.read_whole(path, like)
    note(f"Each image is translated whole, with its shorter side at the run's {like.pixels.shape[-1]} px.")
    if gaps := sum(int(images.pixels.isnan().flatten(1).any(dim=1).sum()) for images in sources):
        note(f"{gaps} of the inputs have no-data pixels. What the outputs show there is invented.")
    return sources


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    images = parser.add_mutually_exclusive_group()
    images.add_argument("--input", type=Path, metavar="FILE|FOLDER", help="translate these in place of a split")
    images.add_argument("--split", choices=["test", "val"], help="default: test. Compare settings on val")
    names = [*solvers.ODE_SOLVERS, *solvers.SDE_SOLVERS]
    parser.add_argument("--solver", choices=names, default=Sampler.solver, help="default: %(default)s")
    parser.add_argument("--steps", type=COUNT, default=Sampler.steps, help="solver steps (default: %(default)s)")
    parser.add_argument("--seed", type=number(int, 0), default=Sampler.seed, help="of the noise (default: %(default)s)")
    parser.add_argument("--keep-duplicates", action="store_true", help="keep held-out images that were trained on")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    sampler = Sampler(args.solver, args.steps, args.seed)
    outputs.check(args.out, args.input)
    checkpoint = runs.load_checkpoint(args.run)
    if sampler.solver in solvers.SDE_SOLVERS and checkpoint["options"]["gamma_scale"] == 0:
        raise UserError("an SDE needs the score, which a run with --gamma-scale 0 does not have. Use --solver heun.")
    if checkpoint["step"] <= checkpoint["stage_one"]:
        raise UserError(
            f"{args.run} is still in stage 1, and has seen no source image. Run its training command again."
        )
    flow, split = load_flow(args.run, checkpoint), held_out(args.run, args.split or "test")
    if not (args.input or args.keep_duplicates):
        split = without_duplicates(split)
    sources = read_inputs(args.input, split["source"]) if args.input else [split["source"]]

    with tqdm(desc="translating", total=sum(map(len, sources)), unit="image") as bar:
        generated = [translate(flow, images, split["target"].dtype, sampler, bar) for images in sources]

    record = asdict(sampler) | {"nfe": sampler.nfe, "noise": flow.source_noise, "guidance": 1.0}
    record |= {"split": None if args.input else args.split or "test", "training_step": checkpoint["step"]}
    with outputs.fresh(args.out, record) as folder:
        outputs.write(folder, "generated", generated, split["target"])
        if not args.input:
            for kind, images in split.items():
                outputs.write(folder, kind, [images], split["source" if kind == "source" else "target"])
            title = f"{record['split']} split: {sampler.solver}, {sampler.steps} steps"
            pictures.draw_grid(folder / "grid.png", split | {"generated": generated[0]}, title)
    print(f"Images:  {args.out / 'generated'}")
    if not args.input:
        print(f"Picture: {args.out / 'grid.png'}\nNext:    {cli.command('metrics', args.out)}")


if __name__ == "__main__":
    cli.run(main)
