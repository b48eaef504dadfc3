"""One batch, shared among several GPUs or machines, or worked through in parts on one.

    torchrun --nproc-per-node 4 train.py ...

Every process draws the same whole batch, noise included, and takes its own rows of it. So each sees different
images and different noise, and the mean of their gradients is the gradient that one process would have found.
A run can therefore stop on four GPUs and go on with one. Only the first process writes.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stochflow import UserError

PATIENCE = timedelta(days=7)  # the others wait while the first process trains the autoencoder

Result = TypeVar("Result")


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if active() else 0


def is_first() -> bool:
    """Whether this is the process that writes and reports. Without torchrun, it is the only one."""
    return rank() == 0


def count() -> int:
    return dist.get_world_size() if active() else 1


@contextmanager
def joined() -> Iterator[None]:
    """Under torchrun, connect to the other processes. All but the first keep quiet, unless they fail."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield
        return
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > (gpus := torch.cuda.device_count()):
            raise UserError(f"this machine has {gpus} GPUs. Start at most one process for each.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE)
    with (
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere) if rank() else nullcontext(),
        redirect_stderr(nowhere) if rank() else nullcontext(),
    ):
        yield
    dist.barrier()  # so that none leaves while the first still saves
    dist.destroy_process_group()


def on_first(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in the first process alone, and give its result or its UserError to all of them."""
    if not active():
        return function(*arguments)
    box: list[Any] = [None, None]
    try:
        box[0] = function(*arguments) if rank() == 0 else None
    except UserError as error:
        box[1] = str(error)
    dist.broadcast_object_list(box, device=torch.device("cpu"))
    if box[1]:
        raise UserError(box[1])
    return box[0]


def largest(number: int) -> int:
    """The largest of every process's number. It travels between CPUs, so no GPU waits for it."""
    box = torch.tensor(number)
    if active():
        dist.all_reduce(box, dist.ReduceOp.MAX)
    return int(box)


def check_batch(batch: int, accumulate: int) -> None:
    if batch % (count() * accumulate):
        raise UserError(f"--batch {batch} must be a multiple of {count()} processes x --accumulate {accumulate}.")


def distributed(model: nn.Module) -> nn.Module:
    """The model, with gradients that are averaged over the processes as they are computed."""
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if active() else model


def micro_batches(network: Any, size: int, accumulate: int) -> Iterator[slice]:
    """This process's rows of a batch, in `accumulate` parts. The processes share gradients after the last part only."""
    parts = count() * accumulate
    for part in range(rank(), parts, count()):
        is_last = part + count() >= parts
        with network.no_sync() if active() and not is_last else nullcontext():
            yield slice(size * part // parts, size * (part + 1) // parts)


def mean(x: Tensor) -> Tensor:
    """The mean of every process's x."""
    if active():
        dist.all_reduce(x)
    return x / count()
