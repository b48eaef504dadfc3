"""Where the tensors live, and what makes that device fast.

A GPU works through a queue while Python runs ahead and fills it. Whatever asks for a value (`.item()`, `if tensor`,
a plain copy from the CPU) waits for the queue to drain and leaves the GPU idle, so a training step does none of that.
Only the OT coupling waits, once a pool.
"""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stochflow import UserError

WORTH_COMPILING = 10_000  # steps; a shorter run would spend longer on compiling than it saves
RESIDENT_SHARE = 0.25  # of the free GPU memory may hold the latents

Network = TypeVar("Network", bound=nn.Module)


def pick() -> torch.device:
    """The device to work on. Processes cannot exchange tensors on Apple's GPU, so torchrun uses the CPU there."""
    if torch.cuda.is_available():
        return supported_gpu(torch.cuda.current_device())
    shared = torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()
    return torch.device("mps" if torch.backends.mps.is_available() and not shared else "cpu")


@cache
def supported_gpu(index: int) -> torch.device:
    """That CUDA device, unless it is older than all that this build of torch has kernels for."""
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(index)
    if built and 10 * major + minor < min(built):
        raise UserError(
            f"this build of torch has no kernels for a GPU of compute capability {major}.{minor}. Install torch's "
            "CUDA 12.6 build, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
        )
    return torch.device("cuda", index)


def precise() -> torch.device:
    """Where float64 can run, which Apple's GPUs lack."""
    return torch.device("cpu") if pick().type == "mps" else pick()


def place(network: Network) -> Network:
    """Move a network to the device, in the memory layout that convolutions run fastest in."""
    if pick().type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = True
    torch.empty(31 * 2**20, dtype=torch.uint8)  # glibc then reuses freed blocks, and a CPU step is 7% faster
    layout = torch.contiguous_format if pick().type == "mps" else torch.channels_last  # whose backward fails on MPS
    return network.to(pick(), memory_format=layout)  # type: ignore[call-overload]


@cache
def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16 itself. Emulated, it would be slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(enabled: bool = True) -> AbstractContextManager[Any]:
    """Convolutions and attention in bf16, where that is faster. It has float32's range, so no loss needs scaling."""
    if not has_bf16(pick()):
        return nullcontext()
    return torch.autocast(pick().type, torch.bfloat16, enabled, cache_enabled=False)  # weights change within it


@contextmanager
def full_precision() -> Iterator[None]:
    """Convolutions in true float32, for pixels themselves: bf16 would round them to 8 bits, and TF32 to 11."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with mixed_precision(False):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def compiled(network: nn.Module, steps: int) -> Any:
    """The same network and weights, with its small operations fused. That needs Triton, and gains nothing on a CPU."""
    has_triton = pick().type == "cuda" and find_spec("triton") and torch.cuda.get_device_capability() >= (7, 0)
    return torch.compile(network, dynamic=False) if has_triton and steps >= WORTH_COMPILING else network


def send(x: Tensor, device: torch.device | None = None) -> Tensor:
    """Copy to the device without waiting for it."""
    device = device or pick()
    if device.type == "mps":  # patches are channels_last, on which some of its backward passes fail
        x = x.contiguous()
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def resident(x: Tensor) -> Tensor:
    """On the GPU if it fits with room to spare. Otherwise it stays where it is, and batches are sent one by one."""
    fits = pick().type == "cuda" and x.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info()[0]
    return x.to(pick()) if fits else x


def batch_size(shape: tuple[int, ...]) -> int:
    """How many images of that shape to encode, translate or score at once."""
    pixels = torch.cuda.mem_get_info()[1] // 2**14 if pick().type == "cuda" else 2**16
    fitting = min(pixels // (shape[-2] * shape[-1]), 16 * pixels // math.prod(shape))  # many bands count too
    return min(256, 2 ** max(0, fitting.bit_length() - 1))
