"""What every training loop needs around its steps: seeds, a progress bar, and saves that lose no work."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm import tqdm

import processes
import stopwatch
from cli import UserError, note
from files import storage
from files.storage import seed_from


def snapshot(parts: dict[str, Any], step: int) -> dict[str, Any]:
    """The state of every network and optimiser in `parts`, after so many steps."""
    for part in parts.values():
        if isinstance(part, nn.Module):
            require_finite(part, step)
    return {"step": step} | {name: part.state_dict() for name, part in parts.items()}


def require_finite(network: nn.Module, step: int) -> None:
    """A NaN stays in the weights once it is there, so it is enough to look before each save."""
    if not torch.stack([weight.isfinite().all() for weight in network.parameters()]).all():
        raise UserError(
            f"the weights are not finite at step {step}. Any earlier checkpoint is unharmed. "
            "If it was the flow that diverged, start a new run with a smaller --lr."
        )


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


def steps(
    label: str, start: int, total: int, seed: int, every: int, save: Callable[[int], None], alone: bool = False
) -> Iterator[int]:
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
            with stopwatch.lap(label):
                yield step
            bar.update()
            stop = max(received, default=0)
            stop = stop if alone else processes.largest(stop)  # all processes stop at the same step
            if processes.rank() == 0 and (stop or (step + 1) % every == 0 or step + 1 == total):
                save(step + 1)
            if stop:
                bar.close()
                note(f"Stopped, and saved at step {step + 1}. The same command goes on from there.")
                raise SystemExit(128 + stop)


def resumable(label: str, parts: dict[str, Any], state: Path, total: int, seed: int, every: int) -> Iterator[int]:
    """The same, for a training by the first process alone, whose whole state is its `parts`."""
    start = restore(parts, storage.load(state)) if state.exists() else 0
    return steps(label, start, total, seed, every, lambda done: storage.save(state, snapshot(parts, done)), alone=True)


def warm_up(step: int, length: int = 50) -> float:
    """A factor on the learning rate, which rises from nothing."""
    return min(1, (step + 1) / length)


def fall(step: int, steps: int) -> float:
    """Another, which falls to nothing over the second half."""
    return min(1, 2 * (1 - step / steps))


def descend(optimiser: torch.optim.Optimizer, lr: float, clip: bool = True) -> None:
    """One update along the gradients that have been gathered, clipped at norm 1."""
    (group,) = optimiser.param_groups
    if clip:
        nn.utils.clip_grad_norm_(group["params"], 1.0, foreach=not group["params"][0].is_mps)
    group["lr"] = lr
    optimiser.step()
    optimiser.zero_grad()


def minimise(optimiser: torch.optim.Optimizer, loss: Tensor, lr: float, clip: bool = True) -> None:
    """One update on that loss. No other optimiser's weights get a gradient."""
    loss.backward(inputs=optimiser.param_groups[0]["params"])
    descend(optimiser, lr, clip)


def update_ema(ema: nn.Module, model: nn.Module, updates: int, decay: float = 0.999) -> None:
    """Average the weights over about the last tenth of the updates so far, and at most 1 / (1 - decay).

    A fixed decay of 0.999 would leave 37% of the random initial weights in the average after 1,000 steps.
    """
    get_ema_multi_avg_fn(min(decay, updates / (updates + 10)))(list(ema.parameters()), list(model.parameters()), None)
