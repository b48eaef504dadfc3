"""The verdict that ends a training: three questions about the translated validation images, with no download.

It is a quick check on at most IMAGES of them, and no replacement for `metrics.py`.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import devices, latents, tasks, views
from stochflow.data import Split
from stochflow.latents import Codec, Latents
from stochflow.normalisation import to_signed
from stochflow.rescaling import rescaled
from stochflow.runs import Run
from stochflow.score_table import KEY_ENDINGS, format_table
from stochflow.transforms import rounded

IMAGES, FEWEST, VALUES = 128, 16, 2**24  # a side
CLEAR_GAIN = 0.5  # the share of rescaling's distance to the targets that a flow has to remove
CLEAR_CORRELATION = 0.1  # and with pairs, what it has to add to the correlation with them
NEIGHBOUR = 5  # a copy is less than half as far from its original as from the fifth nearest training image
PATCHES = 1024  # of a patch run are searched for copies


def image_count(run: Run) -> int:
    """How many validation images to translate for the verdict: fewer if they are large for the device."""
    shape = (run.channels, *run.validation["source"].shape[1:])
    return max(FEWEST, min(IMAGES, 8 * devices.batch_size(shape), VALUES // math.prod(shape)))


def print_verdict(run: Run, split: Split, codec: Codec, trained: Latents) -> None:
    """Judge the "generated" images of a validation split. `trained` are all the training targets."""
    target = split["target"]
    sets = split | {"rescaled": rescaled(split["source"], target, None if run.signed else codec.scales)}
    pixels = {kind: rounded(images.pixels(), images.dtype) for kind, images in sets.items()}
    x = {kind: to_signed(pixels[kind], target.black_white).clamp(-1, 1) for kind in sets if kind != "source"}
    counts = f"{len(split['source'])} validation sources and {len(target)} targets"
    if not (split["source"].unseen() and target.unseen()):
        print("No verdict: the validation images of one side are all training images too.")
    elif min(len(split["source"]), len(target)) < FEWEST:
        print(f"No verdict: {counts} are too few. Add images, or put {FEWEST} each in valA/ and valB/.")
    else:
        three = x["generated"], x["rescaled"], x["target"]
        if target.paired:  # the best guess at a partner is smooth, so texture is a second question
            answers = {"Closer to its partner than rescaling alone?": alike(*three), "In texture too?": closer(*three)}
        else:
            answers = {"Closer to the targets than rescaling alone?": closer(*three)}
            answers["Still like its own source?"] = kept(x["generated"], x["rescaled"])
        answers["Copied from the training targets?"] = copies(run, codec, pixels, trained)
        print(f"Verdict, from {counts}:", *(f"  {question:44}{text}" for question, text in answers.items()), sep="\n")
    if errors := getattr(tasks.TASKS.get(run.config.data), "errors", None):  # a simulator knows the right answers
        found = {ending: errors(pixels[kind], pixels["truth"]) for kind, ending in KEY_ENDINGS.items()}
        print(format_table({name + ending: own[name] for ending, own in found.items() for name in own}))


def answer(share: float) -> str:
    return "yes" if share > 0.5 else "some" if share > 0.1 else "no"


def judge(gain: Tensor, standard_error: Tensor, needed: Tensor | float) -> str:
    """In words, whether a gain over rescaling is both real and as large as `needed`."""
    if gain > 2 * standard_error and gain > needed / 5:
        return "yes" if gain > needed else "not by much"
    return "no" if gain + 2 * standard_error <= needed else "too few images to tell"


def texture(x: Tensor) -> Tensor:
    """(N, features): how strongly images in [-1, 1] excite fixed random filters at three scales, and their colours."""
    filters = torch.randn(16, x.shape[1], 3, 3, generator=torch.Generator().manual_seed(0))
    filters = F.normalize((filters - filters.mean(dim=(2, 3), keepdim=True)).flatten(1)).view_as(filters)
    features = [x.nanmean(dim=(2, 3))[:, :16]]
    for scale in (scale for scale in (1, 2, 4) if 3 * scale <= min(x.shape[2:])):
        response = F.conv2d(F.avg_pool2d(x, scale), filters).abs()
        features += [(response.pow(p).nanmean(dim=(2, 3)).pow(1 / p) + 0.01).log() for p in (1, 4)]
    return torch.cat(features, dim=1)


def energy_distance(x: Tensor, y: Tensor) -> Tensor:
    """2 E|X - Y| - E|X - X'| - E|Y - Y'|, which is 0 on average if both are samples of one distribution."""
    return 2 * torch.cdist(x, y).mean() - torch.pdist(x).mean() - torch.pdist(y).mean()


def closer(generated: Tensor, control: Tensor, target: Tensor) -> str:
    """Whether the outputs' textures are clearly nearer to the targets' than the control's are, and by how much."""
    features = [texture(x) for x in (generated, control, target)]
    mean = features[2].nanmean(dim=0)
    spread = (features[2] - mean).square().nanmean(dim=0).sqrt() + 0.01
    ours, theirs, real = (((x - mean) / spread).nan_to_num() for x in features)
    after, before = (energy_distance(x, real).clamp(min=0) for x in (ours, theirs))
    generator, gains = torch.Generator().manual_seed(0), []
    for _ in range(50):  # between random halves of the images, a statistic varies by about its standard error
        i, j = (torch.randperm(len(x), generator=generator)[::2] for x in (ours, real))
        gains.append(energy_distance(theirs[i], real[j]) - energy_distance(ours[i], real[j]))
    word = judge(before - after, torch.stack(gains).std(), CLEAR_GAIN * before)
    return f"{word}: a texture distance of {after:.2f}, against {before:.2f} for rescaling"


def alike(generated: Tensor, control: Tensor, partners: Tensor) -> str:
    """Whether the outputs correlate better with their partners than the control does. MSE would reward a flat gray."""
    *both, true = ((x - x.nanmean((0, 2, 3), True)).nan_to_num().flatten(1) for x in (generated, control, partners))
    ours, theirs = (F.cosine_similarity(x, true) for x in both)
    theirs = theirs if theirs.mean() > 0 else -theirs  # rescaling could turn dark into bright too
    word = judge((ours - theirs).mean(), (ours - theirs).std() / len(ours) ** 0.5, CLEAR_CORRELATION)
    return f"{word}: a correlation of {ours.mean():.2f}, against {theirs.mean():.2f} for rescaling"


def kept(generated: Tensor, sources: Tensor) -> str:
    """How many outputs correlate best with their own source, apart from what all of a set's images have in common."""
    x, y = (F.normalize((z - z.nanmean(dim=0)).nan_to_num().flatten(1)) for z in (generated, sources))
    share = float(((x @ y.T).argmax(dim=1) == torch.arange(len(x))).float().mean())
    return f"{answer(share)}: {share:.0%} are more like it than like any other"


def copied(images: Tensor, trained: Iterable[Tensor]) -> Tensor:
    """(N,): whether each image is a copy of one in a stream of batches: far nearer to it than to those next to it.

    Nearness alone would not tell, since a blurred image is near to all. Copies score 1, and new images about 0.
    """
    x = images.flatten(1).nan_to_num()
    nearest = x.new_full((len(x), NEIGHBOUR), torch.inf)
    for batch in trained:
        distances = torch.cdist(x, batch.flatten(1).nan_to_num())
        nearest = torch.cat([nearest, distances], dim=1).topk(NEIGHBOUR, largest=False).values
    return nearest[:, 0] < nearest[:, -1] / 2


def copies(run: Run, codec: Codec, pixels: dict[str, Tensor], trained: Latents) -> str:
    """How many outputs are copies, beside unseen real targets. It searches the latents, and so decodes no file."""
    patches, side = run.dataset["train"]["target"].patches, run.dataset["train"]["target"].shape[-1]
    if len(trained) < NEIGHBOUR:
        return f"too few to tell, at {len(trained)}"
    chosen = torch.arange(0, len(trained), -(-len(trained) // PATCHES) if patches else 1)
    size = devices.batch_size(trained.shape)
    both = torch.cat([pixels["generated"], pixels["target"]])[..., :side, :side]
    x = torch.cat([latents.encode(codec, part, "target") for part in both.split(size)])
    batches = (
        trained.take(i, views.View(turn, torch.full((len(i), 2), 0.5))) * trained.std
        for turn in range(views.TURNS if run.config.flips else 1)
        for i in chosen.split(size)
    )
    found = copied(x * trained.std, batches).float().tensor_split([len(pixels["generated"])])
    ours, unseen = (float(x.mean()) for x in found)
    looked = f"{len(chosen)} fixed patches only, so a shifted copy is missed" if patches else f"all {len(chosen)}"
    return f"{answer(ours - unseen)}: {ours:.0%}, against {unseen:.0%} for unseen targets (searched {looked})"
