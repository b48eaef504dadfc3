"""What every training loop needs around its steps: seeds, a progress bar, and saves that lose no work."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from cli import UserError, note
from storage import seed_from

WARM_UP = 50  # steps over which the learning rate rises from nothing


def place(network: nn.Module, device: torch.device) -> None:
    """Move a network to the device, in the memory layout that convolutions run fastest in."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def snapshot(parts: dict[str, Any], step: int) -> dict[str, Any]:
    """The state of every network and optimiser in `parts`, after so many steps."""
    return {"step": step} | {name: part.state_dict() for name, part in parts.items()}


def restore(parts: dict[str, Any], saved: dict[str, Any]) -> int:
    """Load a snapshot, and return its step."""
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["step"]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM land in a list, to be acted on between two steps."""
    received: list[int] = []
    handlers = {s: signal.signal(s, lambda number, _: received.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def steps(label: str, start: int, total: int, seed: int, every: int, save: Callable[[int], None]) -> Iterator[int]:
    """Count from `start`, and call save(steps done) now and then, at the end, and when asked to stop.

    Each step's randomness comes from (seed, step) alone, so a resumed run repeats an unbroken one exactly.
    """
    if 0 < start < total:
        note(f"Resuming the {label} at step {start} of {total}.")
    with (
        deferred_signals() as received,
        tqdm(desc=label, initial=start, total=total, unit="step", mininterval=1) as bar,
    ):
        for step in range(start, total):
            torch.manual_seed(seed_from(seed, label, step))
            yield step
            bar.update()
            if received or (step + 1) % every == 0 or step + 1 == total:
                save(step + 1)
            if received:
                bar.close()
                note(f"Stopped, and saved at step {step + 1}. The same command goes on from there.")
                raise SystemExit(128 + received[0])


def descend(optimiser: torch.optim.Optimizer, loss: Tensor, lr: float, step: int) -> None:
    """One update with clipped gradients. It stops the run before a NaN can reach the weights or a checkpoint."""
    (group,) = optimiser.param_groups
    optimiser.zero_grad()
    loss.backward(inputs=group["params"])
    gradient_norm = nn.utils.clip_grad_norm_(group["params"], 1.0, foreach=not loss.is_mps)
    if not (loss + gradient_norm).isfinite():
        raise UserError(
            f"the loss is not finite at step {step + 1}. Any earlier checkpoint is unharmed. "
            "If it was the flow that diverged, start a new run with a smaller --lr."
        )
    group["lr"] = lr * min(1, (step + 1) / WARM_UP)
    optimiser.step()


@torch.no_grad()
def update_ema(ema: nn.Module, model: nn.Module, updates: int, decay: float = 0.999) -> None:
    """Average the weights over about the last tenth of the updates so far, and at most 1 / (1 - decay).

    A fixed decay of 0.999 would leave 37% of the random initial weights in the average after 1,000 steps.
    """
    keep = min(decay, updates / (updates + 10))
    for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
        average.lerp_(weight, 1 - keep)
