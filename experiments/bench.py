"""How fast are the training step and the sampler? Both are the real ones, on random weights and made-up images.

On a GPU the models have the papers' sizes; elsewhere, our defaults at 32 px. If TorchCFM is installed
(pip install --no-deps torchcfm POT), its usual loop is timed in alternation with ours: eager float32, with its UNet in
the shape that comes closest to our count of operations. What difference remains is taken out of the ratio.

    python -m experiments.bench
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, count
from statistics import median

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from stochflow import cli, data, devices, interpolants, sample, tasks, train, unet, vae
from stochflow.config import Config
from stochflow.latents import Codec, Latents
from stochflow.normalisation import fit_scale
from stochflow.pretrained.taesd3 import TinyAutoencoder

from . import rival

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
    """What the job's tensors need beyond the weights and the optimiser's state. MPS keeps no count."""
    if devices.pick().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        peak = torch.cuda.max_memory_allocated() - before
    elif devices.pick().type == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            job()
        peak = max(accumulate(event.self_cpu_memory_usage for event in profile.function_events))
    else:
        return ""
    return f", peak {peak / 1e6:,.0f} MB"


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
    """Our training step as in a run of that many steps, which decides whether it is compiled."""
    channels, side, _ = sides[0].x.shape[2:]
    model = devices.place(unet.UNet(**unet.architecture(channels, side, config.width)))
    ema, optimiser, network = copy.deepcopy(model), train.make_optimiser(model, config), devices.compiled(model, steps)
    coupled, counter = train.training_batches(*sides, config), count()

    def step() -> None:
        train.training_step(network, optimiser, next(coupled), config, number := next(counter), in_stage_one=False)
        train.update_ema(ema, model, number)

    return step


def torchcfm_step(config: Config, sides: train.Sides, our_operations: int) -> Job:
    """TorchCFM's training step, with our number of levels and the UNet that comes closest to our operations."""
    shape = tuple(sides[0].x.shape[2:])
    ours = unet.architecture(shape[0], shape[-1], config.width)
    levels, width = len(ours["widths"]), ours["widths"][0]
    shapes = [
        (w, [min(level + 1, most) for level in range(levels)], blocks, attention)
        for w in range(max(32, width // 32 * 32 - 32), width + 33, 32)
        for most in range(1, min(levels, 4) + 1)
        for blocks in (1, 2, 3)
        for attention in (0, ours["attention"])
    ]

    def gap(arguments: tuple[int, list[int], int, int]) -> int:
        with torch.device("meta"):
            forward = operations(lambda: rival.make_unet(shape, *arguments)(torch.rand(1), torch.rand(1, *shape)))
        return abs(3 * config.batch * forward - our_operations)

    model = rival.make_unet(shape, *min(shapes, key=gap))
    return rival.make_step(model, sides, config.batch, config.lr, ot=config.coupling == "ot")[0]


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
    times = seconds(jobs, 16)  # a whole number of OT pools
    rates = {name: work.get(name, work["stochflow"]) / took for name, took in times.items()}
    for name, rate in rates.items():
        speed = f"{rate / 1e9:,.0f} GFLOP/s ({rate / best:.0%} of the ceiling)"
        speed += f", {rate / rates['TorchCFM']:.2f} x TorchCFM's" if "TorchCFM" in rates else ""
        amount = f"{1000 * times[name]:7.1f} ms for {rate * times[name] / 1e9:,.2f} GFLOP"
        print(f"  {name:20}{amount}: {speed}{peak_memory(jobs[name])}", flush=True)


def time_sampling(config: Config, autoencoder: vae.Autoencoder | TinyAutoencoder, count: int, size: int) -> None:
    """Print the time of sampling, from images in memory to images in memory."""
    source = data.in_memory(torch.randint(256, (count, 3, size, size)).float(), list(map(str, range(count))), "uint8")
    scales = dict.fromkeys(["source", "target"], fit_scale(source.first(1).summary, source.black_white))
    codec = Codec(scales, 3, torch.tensor(0.0), torch.tensor(1.0), devices.place(autoencoder))
    _, channels, side, _ = autoencoder.encode(torch.zeros(1, 3, size, size, device=devices.pick())).shape
    model = devices.place(unet.UNet(**unet.architecture(channels, side, config.width)))
    flow = sample.Flow(
        model,
        codec,
        interpolants.make_gamma(config.gamma, config.gamma_scale),
        config.source_noise,
        domains={"target": source.domain()},
    )
    print(f"Sampling: {count} images of {size} px, UNet of {sum(p.numel() for p in model.parameters()):,} parameters")

    def translate(steps: int) -> None:
        deque(sample.translate(flow, sample.Sampler("euler", steps, kappa=config.kappa), source), maxlen=0)

    jobs: dict[str, Job] = {f"{nfe:2} NFE": partial(translate, nfe) for nfe in (50, 4)}
    memory = peak_memory(jobs[" 4 NFE"])
    for name, took in seconds(jobs, 1).items():
        print(f"  {name}{took:7.2f} s{memory}", flush=True)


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
        time_sampling(Config(), vae.Autoencoder(**vae.architecture("train", 3, 32, None)), 64, 32)
        time_training(Config(), (32, 8, 8), best)


if __name__ == "__main__":
    cli.run(main)
