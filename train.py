"""Learn a flow from the source images to the target images (Algorithm 1).

Each step draws a batch from both sides, pairs them, perturbs the sources, picks a point on a noisy path between
each pair, and regresses the network on that path's velocity and noise. By default the pairing is minibatch optimal
transport (OT), both noises are weak, and --two-stage spends the first half of the steps on noise as the source.

On a few hundred images, that alone learns every chance difference between the two sets, and changes new images for no
reason. So unpaired runs have three safeguards of ours, which --plain leaves out: `match_domains` does in closed form
what needs no network, `viewed_share` multiplies the images, and `make_optimiser` forgets what few images show.

    python train.py --data galaxies --two-stage
    python train.py --data FOLDER --two-stage
    torchrun --nproc-per-node 4 train.py --data seasonet --root DIR

The same command again resumes; a larger --steps goes on from the end.
"""

import copy
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stochflow import interpolants, sample, unet, vae

# isort: split
from stochflow import checkpoints, cli, data, devices, latents, loop, monitor, nodata, optim, processes, runs, tasks
from stochflow.autoencoders import TrainingImages
from stochflow.class_labels import assign_to_split
from stochflow.config import Config, make_parser
from stochflow.initial_weights import copy_into
from stochflow.latents import Codec, Latents
from stochflow.normalisation import LINEAR_RANGE, Scale, normalise
from stochflow.start import open_run
from stochflow.storage import seed_from
from stochflow.transforms import repeat_channels
from stochflow.verdict import image_count, print_verdict, unexplained
from stochflow.views import LABEL_LENGTH, View, draw_view, view_label

OT_POOL = 256  # images a side that are coupled in one go: among more candidates, OT finds closer partners
POOL_VALUES = 2**25  # or fewer, if they are large
PLENTY = 1800  # images a side, from which overfitting needs little care
MOST_DECAY = 8.0  # of the weights, with the fewest images
MEASURED = 1024  # images a side, at most, on which the two domains are compared
EMA_DECAY = 0.999
REPORT_EVERY = 500  # steps between held-out losses and pictures, unless saves are rarer
CHOICES: dict[str, Collection[str]] = {  # options that name an entry of a table, to which a fork can add
    "gamma": interpolants.GAMMAS,
    "path": interpolants.PATHS,
    "weighting": interpolants.WEIGHTINGS,
    "network": unet.NETWORKS,
}

# Sources x0 and targets x1, each (B, C, H, W); the targets' labels (B,); 1 where both have data, (B, 1, H, W); and the
# label of their view, (B, LABEL_LENGTH).
Batch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Network = Callable[..., tuple[Tensor, Tensor]]  # (x_t, t, label), and with labelled views the view, to (v, eta)
Sides = tuple[Latents, Latents]  # all of a split's sources and targets, whole or as patches; `take` fetches some
Pool = tuple[Tensor, Tensor, View]  # the indices of some sources and as many targets, and one flip and shift for both


def train(config: Config) -> Path:
    """From image files to a finished run, whose folder is returned. The rest of this file follows in this order."""
    with processes.joined(), open_run(config) as run:  # reads the images, and the checkpoint if there is one
        checkpoints.require_known(run.checkpoint["options"], CHOICES)
        config, classes, codec = run.config, run.checkpoint["classes"], prepare_codec(run)
        flips = config.flips or config.labelled_views
        shifts = config.labelled_views and isinstance(codec.vae, vae.LinearAutoencoder)  # others are too slow for that
        training = latents.encode_split(codec, run.dataset["train"], classes, flips, shifts)
        validation = latents.encode_split(codec, run.validation, classes)
        ema = training_loop(run, codec, training, validation, len(classes))
        if processes.is_first():
            translated = translate_validation(run, codec, ema, image_count(run))
            shares = unexplained(ema, training, validation, config, held_out_losses)
            print_verdict(run, translated, codec, training[1], shares)
            monitor.print_next_steps(run.folder)
    return run.folder


def prepare_codec(run: runs.Run) -> Codec:
    """The way from images to the latents that the flow runs on, and back: normalisation, then the autoencoder."""
    if "codec" not in run.checkpoint:  # a new run. Under torchrun, one process does this for all.
        run.checkpoint["codec"] = processes.on_first(fit_codec, run)
    saved = processes.on_first(runs.load_autoencoder, run.folder, run.checkpoint)
    return latents.load_codec(run.checkpoint["codec"], vae.build(saved) if saved else None)


def fit_codec(run: runs.Run) -> checkpoints.CodecState:
    """Measure each side's pixels, fit or train the autoencoder on both sides, and measure its latents."""
    split = run.dataset["train"]
    codec = Codec({side: run.fit_scale(side) for side in split}, run.channels)
    if run.vae_choice:  # under --vae none, the flow runs on pixels
        saved = vae.load_or_train(run.vae_choice, TrainingImages(split, codec.scales, run.channels), run.config)
        runs.save_autoencoder(run.folder, saved)
        codec = replace(codec, vae=vae.build(saved))
    if run.config.safeguards:
        codec = match_domains(run, codec)
    # Each latent channel is divided by std ** whitening. 0.5 keeps faint detail from counting as much as the picture.
    whitening = 1.0 if run.vae_choice and run.vae_choice.published else 0.5
    return latents.whitened(codec, split, whitening, run.initial).state()


def match_domains(run: runs.Run, codec: Codec) -> Codec:
    """The codec, made to change sharpness, contrast, brightness and extreme values only if the domains differ in them.

    Normalising each domain by its own statistics is already a translation, and passes on their sampling errors.
    Each is still centred on its own mean, or the flow would learn the chance difference between the two.
    """
    x0, x1 = (latents.affordable(run.dataset["train"][side], MEASURED).pixels() for side in ("source", "target"))
    codec = replace(codec, kernel=interpolants.fit_filter(x0, repeat_channels(x1, x0.shape[1])))
    source, target = codec.scales["source"], codec.scales["target"]
    if codec.kernel is not None:
        x0 = latents.filtered(codec, x0, "source").cpu()
        source = run.fit_scale("source", x0)

    def means(statistic: Callable[[Tensor], Tensor], scale: Scale) -> list[Tensor]:
        """Each source's and each target's mean of a statistic of its normalised pixels. The sources have that scale."""
        both = (statistic(normalise(x, own)).where(~x.isnan(), torch.nan) for x, own in [(x0, scale), (x1, target)])
        return [x.nanmean(dim=(2, 3)) for x in both]

    # A test on few images, or of rare values, can miss even a large difference. So each has a plain bound beside it.
    if x0.shape[1] == x1.shape[1]:
        contrasts = means(torch.square, replace(source, std=target.std))
        if (source.std / target.std).log().abs().max() < 0.3 and not interpolants.differ(*contrasts):
            source = replace(source, std=target.std)
            codec = replace(codec, keeps_brightness=not interpolants.differ(*means(torch.clone, target)))
        tails = means(lambda x: F.relu(x.abs() - LINEAR_RANGE), source)
        less, more = sorted(float(x.nanmean()) for x in tails)
        codec = replace(codec, keeps_tails=more <= 3 * less and not interpolants.differ(*tails))
        if more > 1e-3:  # a few bright objects make the means, whose difference would then only move the empty ground
            codec = replace(codec, keeps_brightness=False)
    return replace(codec, scales={"source": source, "target": target})


def training_loop(run: runs.Run, codec: Codec, training: Sides, validation: Sides, classes: int) -> nn.Module:
    """Train the UNet from the checkpoint's step to --steps, and return the moving average of its weights."""
    config, checkpoint = run.config, run.checkpoint
    if "unet" not in checkpoint:  # a new run
        channels, size, _ = training[0].shape  # of one latent
        shape = run.initial["unet"] if run.initial else unet.architecture(channels, size, config.width)
        checkpoint["unet"] = shape | {"classes": classes}
        if config.network == "unet":
            checkpoint["unet"]["views"] = LABEL_LENGTH if config.labelled_views else 0
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = devices.place(unet.NETWORKS[config.network](**checkpoint["unet"]))
    if run.initial:  # --init names a run to start from
        copy_into(model, run.initial, checkpoint["classes"])
    ema = copy.deepcopy(model)
    optimiser = make_optimiser(model, config, min(map(len, training)))
    network = devices.compiled(processes.distributed(model), config.steps)  # `model`, wrapped for GPUs if need be
    monitor.announce_network(model)

    first_step, stage_one_steps = checkpoint["step"], checkpoint["stage_one"]  # the second is 0 without --two-stage
    # Room for the two losses of each step to come.
    checkpoint["losses"] = F.pad(checkpoint["losses"], (0, 0, 0, config.steps - first_step)).to(devices.pick())
    batches = training_batches(*training, config, first_step)
    # `resume_steps` loads the checkpoint into model, ema and optimiser, seeds each step, and saves them now and then.
    for step in loop.resume_steps("flow", {"model": model, "ema": ema, "optimiser": optimiser}, run):
        in_stage_one = step < stage_one_steps
        checkpoint["losses"][step] = training_step(network, optimiser, next(batches), config, step, in_stage_one)
        update_ema(ema, model, step if in_stage_one else step - stage_one_steps)  # each stage starts its own average

        done = step + 1
        report = done % max(REPORT_EVERY, config.save_every) == 0 or done in (stage_one_steps, config.steps)
        if report and processes.is_first():
            loop.require_finite(model, done)
            pool = pool_size(*training, config)
            checkpoint["held_out_losses"][done] = held_out_losses(ema, validation, config, pool, in_stage_one)
            monitor.draw_losses(run.folder, checkpoint)
            if run.method == "flow":  # two baselines borrow this loop, and sample in their own way
                shown = translate_validation(run, codec, ema, monitor.COLUMNS, in_stage_one)
                monitor.draw_samples(run.folder, shown, done, in_stage_one)
    return ema


def make_optimiser(model: nn.Module, config: Config, images: int = PLENTY) -> torch.optim.AdamW:
    """AdamW with the paper's betas, for that many images a side. Each step sets its learning rate.

    Weight decay erases what the last 1 / (lr * decay) steps have not confirmed. So with few images the convolutions,
    which could memorise them, get a strong one: chance details then fade as fast as they are learned.
    """
    usual = 0.1 if config.safeguards else 0.2
    decay = usual if config.weight_decay is None else config.weight_decay
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if config.safeguards and config.weight_decay is None and not config.init:  # it would erase what --init brings
        strong = min(MOST_DECAY, decay * max(1, PLENTY / images) ** 2)
        convolutions = {"params": [weight for weight in model.parameters() if weight.ndim == 4], "weight_decay": strong}
        groups = [convolutions, {"params": [weight for weight in model.parameters() if weight.ndim != 4]}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=decay, fused=True)


# Draw and couple. The order of the images follows from (seed, epoch) alone, so a resumed run, and every process of a
# shared one, finds the same batches.


def training_batches(sources: Latents, targets: Latents, config: Config, first_step: int = 0) -> Iterator[Batch]:
    """Coupled batches without end, one epoch after another, beginning with the one for `first_step`."""
    size = pool_size(sources, targets, config)
    viewed = viewed_share(sources, targets) if config.labelled_views else 0
    epochs_done, steps_into_epoch = divmod(first_step, config.steps_per_epoch(len(targets)))
    pools_done, steps_into_pool = divmod(steps_into_epoch, size // config.batch)
    pools = chain.from_iterable(draw_epoch(sources, targets, config, size, n, viewed) for n in count(epochs_done))
    return islice(coupled_batches(sources, targets, config, islice(pools, pools_done, None)), steps_into_pool, None)


def viewed_share(sources: Latents, targets: Latents) -> float:
    """The share of pools that get one of 8 turns and 16 shifts, which leaves 128 times as many images to memorise.

    The network is told the view, and sampling asks for none. So a turned sky teaches it about skies, but no output gets
    one (Karras et al. 2022). Views slow learning, so some pools go without where overfitting is the lesser risk:
    if there are many images, or if the domains differ far more than the images within them do.
    """
    plenty = min(len(sources), len(targets)) / PLENTY
    separation = interpolants.separation(sources.examples(), targets.examples())
    return 1 - max(min(0.5, plenty**3), separation**2)


def draw_epoch(
    sources: Latents, targets: Latents, config: Config, size: int, epoch: int, viewed: float = 0
) -> Iterator[Pool]:
    """Each target once, with a source for it, in pools of that size. A share of the pools is `viewed`."""
    generator = torch.Generator().manual_seed(seed_from(config.seed, "epoch", epoch))
    length = config.steps_per_epoch(len(targets)) * config.batch
    # Source i[k] will meet target j[k]. As drawn, that is the independent coupling.
    i, j = shuffled(len(sources), length, generator), shuffled(len(targets), length, generator)
    if config.coupling == "paired":
        i = j
    if config.coupling == "grouped":
        i = interpolants.grouped_coupling(sources.groups, targets.groups[j], generator)
    for pool_i, pool_j in zip(i.split(size), j.split(size), strict=True):
        if viewed and torch.rand((), generator=generator) < viewed:
            yield pool_i, pool_j, draw_view(len(pool_j), True, generator, targets.shifts)
        else:
            yield pool_i, pool_j, draw_view(len(pool_j), config.flips, generator)


def coupled_batches(sources: Latents, targets: Latents, config: Config, pools: Iterable[Pool]) -> Iterator[Batch]:
    """Fetch each pool's latents, let OT pair them anew if that is the coupling, and deal them into batches."""
    for i, j, view in pools:
        x0, x1, label = sources.take(i, view), targets.take(j, view), targets.labels[j]
        if config.coupling == "ot":
            unwhitened = (x0 * sources.std).nan_to_num_(), (x1 * targets.std).nan_to_num_()  # undoes the whitening
            x0 = x0[devices.send(interpolants.ot_coupling(*unwhitened, label))]
        x0, x1, valid = nodata.blank_both(x0, x1)
        told = devices.send(view_label(view, with_turn=not config.flips))  # --flips says that turns make no difference
        pool = x0, x1, devices.send(label), valid, told.expand(len(j), -1)
        yield from zip(*(x.split(config.batch) for x in pool), strict=True)


def shuffled(n: int, length: int, generator: torch.Generator) -> Tensor:
    """`length` random indices below n, of which none is used again until all have been."""
    return torch.cat([torch.randperm(n, generator=generator) for _ in range(math.ceil(length / n))])[:length]


def pool_size(sources: Latents, targets: Latents, config: Config) -> int:
    """How many images a side OT couples at once: one batch, or as many as hold up to a quarter of the images.

    Coupling them all would give the same pairs in every epoch, which the network would learn by heart. Labelled views
    make that harder, and allow twice as many.
    """
    most = min(OT_POOL, len(sources) // 4, len(targets) // 4) * (2 if config.labelled_views else 1)
    most = min(most, POOL_VALUES // math.prod(targets.shape))
    return config.batch * max(1, most // config.batch if config.coupling == "ot" else 1)


# The step.


def training_step(
    network: nn.Module, optimiser: torch.optim.AdamW, batch: Batch, config: Config, step: int, in_stage_one: bool
) -> Tensor:
    """One update of the weights on a coupled batch. Returns its v loss and its eta loss."""
    noisy = weighted_batch(batch, config, in_stage_one)
    total = torch.zeros(2, device=devices.pick())
    for part in processes.micro_batches(network, noisy, config.accumulate):  # by default, the whole batch at once
        with devices.mixed_precision():
            losses = batch_losses(network, part, config) / config.accumulate
        losses.sum().backward()
        total += losses.detach()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    for group in optimiser.param_groups:
        group["lr"] = config.lr * optim.warm_up(step)
    optimiser.step()
    optimiser.zero_grad()
    return processes.mean(total)


def weighted_batch(batch: Batch, config: Config, in_stage_one: bool) -> tuple[Tensor, ...]:
    """All that `batch_losses` takes: the noisy batch, the weight of each position's error, and the view."""
    x0, x1, label, valid, view = batch
    x_t, t, label, velocity, z = noisy_batch(x0, x1, label, config, in_stage_one)
    return x_t, t, label, velocity, z, interpolants.loss_weight(t, valid, config.weighting), view


def batch_losses(network: Network, weighted: Sequence[Tensor], config: Config) -> Tensor:
    """The v loss and the eta loss of a `weighted_batch`."""
    *noisy, view = weighted
    return interpolants.losses(partial(network, view=view) if config.labelled_views else network, *noisy)


def noisy_batch(
    x0: Tensor, x1: Tensor, label: Tensor, config: Config, in_stage_one: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Apply the three injections to a coupled batch.

    Returns the network's inputs (x_t, t, label), and then what it should answer (the velocity, z).
    """
    x0 = interpolants.perturb_source(x0, torch.randn_like(x0), config.source_noise, in_stage_one)
    t, z = interpolants.draw_times(x0, early=config.times == "early"), torch.randn_like(x0)
    gamma = interpolants.make_gamma(config.gamma, config.gamma_scale)
    x_t, velocity = interpolants.interpolate(x0, x1, z, t, gamma, config.path)
    eta_target = z if config.gamma_scale else 0 * z  # without gamma, x_t says nothing of z
    return x_t, t, interpolants.drop_labels(label), velocity, eta_target


@torch.no_grad()
def update_ema(ema: nn.Module, model: nn.Module, updates: int) -> None:
    """Move the exponential moving average of the weights, which is what samples, towards the model's.

    It averages about the last tenth of the `updates` so far, until its decay reaches EMA_DECAY. A constant 0.999
    would leave 37% of the random initial weights in the average after 1,000 steps.
    """
    decay = min(EMA_DECAY, updates / (updates + 10))
    torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 1 - decay)  # ema += (1 - decay) (w - ema)


# Reports, on images that are not trained on.


@torch.no_grad()
def held_out_losses(model: Network, validation: Sides, config: Config, pool: int, in_stage_one: bool) -> list[float]:
    """The v loss and the eta loss over one epoch of the validation split, always with the same times and noise."""
    torch.manual_seed(0)
    config = replace(config, flips=False)
    if config.coupling == "grouped":  # a small split may lack a group's sources
        config = replace(config, coupling="independent")
    losses = []
    for batch in coupled_batches(*validation, config, draw_epoch(*validation, config, pool, epoch=0)):
        noisy = weighted_batch(batch, config, in_stage_one)
        with devices.mixed_precision():
            losses.append(batch_losses(model, noisy, config))
    return torch.stack(losses).mean(dim=0).tolist()


def translate_validation(
    run: runs.Run, codec: Codec, ema: nn.Module, limit: int, in_stage_one: bool = False
) -> data.Split:
    """At most `limit` images from all over the validation split, with their translations added as "generated"."""
    flow = sample.make_flow(ema, codec, run.checkpoint, in_stage_one)
    sampler = sample.choose_sampler(flow.options, {})
    split = {kind: images.spread(limit) for kind, images in run.validation.items()}
    sources = assign_to_split(split, None, sampler.seed)
    return split | {"source": sources, "generated": data.concatenate(sample.translate(flow, sampler, sources))}


def parser(description: str | None = __doc__, without: Container[str] = ()) -> cli.Parser:
    """The flags of a training run, which stochflow/config.py lists, less the options named in `without`."""
    return make_parser(description, list(tasks.TASKS), CHOICES, without)


def main(argv: Sequence[str]) -> Path:
    return train(tasks.configure(vars(parser().parse_args(argv))))


if __name__ == "__main__":
    cli.run(main)
