"""A batch gives one gradient, however many processes and parts it is shared among."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from conftest import ROOT, TINY, fit
from test_classes import make_classes

from stochflow import UserError, devices, processes, train
from stochflow.config import Config
from stochflow.run import checkpoints

FLAGS = ["--classes", "--two-stage", "0.3", "--batch", "8"]


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, t, label):
        return self.gain * x, self.gain * x


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        local = ["--master-addr", "127.0.0.1", "--master-port", str(unused.getsockname()[1])]
    return [*launcher, *local, str(ROOT / "train.py"), *TINY, *FLAGS, *map(str, arguments)]


def environment():
    return os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def gradient(run):
    """Adam's first moment is a running mean of the gradients."""
    moments = checkpoints.load(run)["optimiser"]["state"].values()
    return torch.cat([moment["exp_avg"].flatten() for moment in moments])


def assert_alike(run, other):
    rounding = 1e-2 if devices.has_bf16(torch.device("cpu")) else 1e-3  # each part's gradient is rounded by itself
    assert (gradient(run) - gradient(other)).norm() < rounding * gradient(run).norm()
    torch.testing.assert_close(
        checkpoints.load(run)["losses"], checkpoints.load(other)["losses"], rtol=rounding / 100, atol=1e-5
    )


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pick", lambda: torch.device("cpu"))
    return make_classes(tmp_path / "data")


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.mps.is_available(), reason="several processes need CUDA or a CPU alone")
def test_two_processes_find_the_gradient_of_one_and_resume_its_run(data, tmp_path):
    def launch(*arguments):
        command = torchrun("--data", data, "--out", "two", "--two-stage", 0, *arguments)
        return subprocess.run(
            command, env=environment(), capture_output=True, text=True, check=True, timeout=240
        ).stdout

    def alone(out, steps):
        return fit(*FLAGS, "--data", data, "--out", out, "--two-stage", 0, "--steps", steps)

    assert launch("--steps", 3).count("Next:") == 1
    assert_alike(tmp_path / "two", alone("one", 3))
    alone("two", 4)
    launch("--steps", 6, "--accumulate", 2)
    assert_alike(tmp_path / "two", alone("one", 6))


def test_accumulation_finds_the_same_gradient(data):
    assert_alike(*(fit(*FLAGS, "--data", data, "--out", f"in{parts}", "--accumulate", parts) for parts in (1, 4)))
    with pytest.raises(UserError, match="multiple of"):
        fit(*FLAGS, "--data", data, "--accumulate", 3)


def test_each_process_takes_its_own_rows_and_noise(monkeypatch):
    def seen(accumulate):
        """The network's inputs in one step. Sources and targets are all 0, so these are nothing but noise."""
        network, inputs = Scaling(), []
        network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        list(train.training_loop(network, [torch.zeros(2, 8, 5).unbind()], Config(steps=1, accumulate=accumulate)))
        return inputs

    (whole,), parts = seen(accumulate=1), []
    monkeypatch.setattr(processes, "count", lambda: 2)
    for rank in (0, 1):
        monkeypatch.setattr(processes, "rank", lambda rank=rank: rank)
        parts += seen(accumulate=2)
    assert len(parts) == 4
    assert torch.cat(parts).flatten().sort().values.tolist() == whole.unique().tolist()


@pytest.mark.slow
def test_stopping_torchrun_saves_the_step_that_it_was_at(data, tmp_path):
    command = torchrun("--data", data, "--out", "run", "--steps", 100_000, "--save-every", 100_000, "--two-stage", 2e-5)
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "run/samples.png").exists() and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    said = process.communicate()[1]
    assert f"saved at step {checkpoints.load(tmp_path / 'run')['step']}." in said
