"""How fast are the training step and the sampler? Both are the real ones, on random weights and made-up images.

On a GPU the models have the papers' sizes; elsewhere, our defaults at 32 px. If TorchCFM is installed
(pip install --no-deps torchcfm POT), its usual loop is timed in alternation with ours: eager float32, with its UNet at
the width that comes closest to our count of operations.

    python -m experiments.bench
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import count
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import batches
import cli
import data
import devices
import loop
import sample
import tasks
import train
import train_vae
import unet
from config import Config
from interpolants import make_gamma
from latents import Codec, Latents
from scales import fit_scale
from tiny_vae import TinyAutoencoder
from vae import Autoencoder

Job = Callable[[], object]
ROUNDS = 5


def seconds(jobs: dict[str, Job], repeats: int) -> dict[str, float]:
    """For one call of each job: the median over rounds in which they take turns, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + ROUNDS):
        for name, job in jobs.items():
            began = time.perf_counter()
            for _ in range(repeats):
                job()
            if devices.pick().type != "cpu":
                torch.accelerator.synchronize()
            times[name].append((time.perf_counter() - began) / repeats)
    return {name: median(own[1:]) for name, own in times.items()}


def operations(job: Job) -> int:
    with FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()


def peak_memory(job: Job) -> str:
    """What the job needs beyond the weights and the optimiser's state. Only CUDA keeps count."""
    if devices.pick().type != "cuda":
        return ""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return f", {(torch.cuda.max_memory_allocated() - before) / 1e9:.1f} GB beyond the weights"


def ceiling() -> float:
    """Operations a second in a large bf16 matrix product on CUDA, or in a bare 3 x 3 convolution elsewhere."""
    device = devices.pick()
    if device.type == "cuda":
        a = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        return 2 * 8192**3 / seconds({"": lambda: a @ a}, 20)[""]
    x, convolution = (
        torch.randn(32, 16, 16, 128, device=device).permute(0, 3, 1, 2),
        devices.place(nn.Conv2d(128, 128, 3)),
    )
    return operations(lambda: convolution(x)) / seconds({"": lambda: convolution(x)}, 10)[""]


def our_step(config: Config, sides: train.Sides, steps: int) -> Job:
    """As in a run of that many steps, which decides whether it is compiled."""
    channels, side, _ = sides[0].x.shape[2:]
    model = devices.place(unet.UNet(**unet.architecture(channels, side, config.width)))
    ema, optimiser, network = copy.deepcopy(model), train.make_optimiser(model, config), devices.compiled(model, steps)
    coupled, counter = batches.endless(*sides, config), count()

    def step() -> None:
        train.update(network, optimiser, next(coupled), config, number := next(counter), stage_one=False)
        loop.update_ema(ema, model, number)

    return step


def torchcfm_step(config: Config, sides: train.Sides, our_operations: int) -> Job:
    from torchcfm import ConditionalFlowMatcher, ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models.unet import UNetModel

    shape, device = tuple(sides[0].x.shape[2:]), devices.pick()
    ours = unet.architecture(shape[0], shape[-1], config.width)
    attended = ",".join(str(shape[-1] >> level) for level in range(len(ours["widths"]))[-ours["attention"] :])

    def make(width: int) -> nn.Module:
        multiples = [w // ours["widths"][0] for w in ours["widths"]]
        return UNetModel(shape, width, ours["blocks"], multiples, num_head_channels=32, attention_resolutions=attended)

    def gap(width: int) -> int:
        with torch.device("meta"):
            forward = operations(lambda: make(width)(torch.rand(1), torch.rand(1, *shape)))
        return abs(3 * config.batch * forward - our_operations)

    model = make(min(range(32, 257, 32), key=gap)).to(device)
    ema, optimiser = copy.deepcopy(model), torch.optim.Adam(model.parameters(), config.lr)
    matcher = ExactOptimalTransportConditionalFlowMatcher() if config.coupling == "ot" else ConditionalFlowMatcher()

    def step() -> None:
        torch.set_float32_matmul_precision("highest")  # PyTorch's default; its convolutions use TF32 in any case
        t, x_t, velocity = matcher.sample_location_and_conditional_flow(
            *(side.take(torch.randint(len(side), (config.batch,))) for side in sides)
        )
        optimiser.zero_grad()
        F.mse_loss(model(t, x_t), velocity).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        loop.update_ema(ema, model, 10**6)
        torch.set_float32_matmul_precision("high")

    return step


def time_training(config: Config, shape: tuple[int, int, int], best: float) -> None:
    none = torch.zeros(2048, dtype=torch.long)
    x0, x1 = (Latents(devices.resident(torch.randn(1, len(none), *shape)), none, none) for _ in range(2))
    jobs = {"stochflow": our_step(config, (x0, x1), 1)}
    work = {"stochflow": operations(jobs["stochflow"])}
    if devices.pick().type == "cuda":
        jobs["stochflow, compiled"] = our_step(config, (x0, x1), devices.WORTH_COMPILING)
    if find_spec("torchcfm"):
        jobs["TorchCFM"] = torchcfm_step(config, (x0, x1), work["stochflow"])
        work["TorchCFM"] = operations(jobs["TorchCFM"])
    print(f"Training step: {config.batch} latents of {shape}, {config.coupling} coupling")
    for name, took in seconds(jobs, 10).items():
        own = work.get(name, work["stochflow"])
        rate = f"{own / took / 1e9:,.0f} GFLOP/s ({own / took / best:.0%} of the ceiling)"
        print(
            f"  {name:20}{1000 * took:7.1f} ms for {own / 1e9:,.1f} GFLOP: {rate}{peak_memory(jobs[name])}", flush=True
        )


def time_sampling(config: Config, vae: Autoencoder | TinyAutoencoder, count: int, size: int) -> None:
    """From images in memory to images in memory, with encoding and decoding."""
    source = data.in_memory(torch.randint(256, (count, 3, size, size)).float(), list(map(str, range(count))), "uint8")
    scales = dict.fromkeys(["source", "target"], fit_scale(source.first(1).summary, (0, 255)))
    codec = Codec(scales, 3, torch.tensor(0.0), torch.tensor(1.0), devices.place(vae))
    _, channels, side, _ = vae.encode(torch.zeros(1, 3, size, size, device=devices.pick())).shape
    model = devices.place(unet.UNet(**unet.architecture(channels, side, config.width)))
    flow = sample.Flow(model, codec, make_gamma(config.gamma, config.gamma_scale), config.source_noise)
    print(f"Sampling: {count} images of {size} px, UNet of {sum(p.numel() for p in model.parameters()):,} parameters")
    for nfe in (50, 4):

        def job(nfe: int = nfe) -> None:
            deque(sample.translate(flow, source, "uint8", sample.Sampler("euler", nfe, kappa=config.kappa)), maxlen=0)

        print(f"  {nfe:2} NFE{seconds({'': job}, 1)['']:7.2f} s{peak_memory(job)}", flush=True)


def main(argv: Sequence[str]) -> None:
    cli.Parser(__doc__).parse_args(argv)
    torch.manual_seed(0)
    on_gpu, best = devices.pick().type == "cuda", ceiling()
    name = torch.cuda.get_device_name() if on_gpu else f"{devices.pick()}, {torch.get_num_threads()} threads"
    print(f"{name}, torch {torch.__version__}. Ceiling: {best / 1e9:,.0f} GFLOP/s")
    if on_gpu:
        time_sampling(tasks.configure({"data": "spacenet8"}), TinyAutoencoder(), 256, 256)
        time_training(tasks.configure({"data": "mimic"}), (3, 64, 64), best)
    else:
        time_sampling(Config(), Autoencoder(**train_vae.architecture(3, 32, None)), 64, 32)
        time_training(Config(), (16, 8, 8), best)


if __name__ == "__main__":
    cli.run(main)
