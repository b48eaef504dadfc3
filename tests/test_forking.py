"""The changes in docs/forking.md that edit lines: an option, a loss term and a second input."""

import json
import re
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, TINY, contents

from course import __main__ as course
from stochflow import UserError, sample


def apply(diff, folder):
    for name, hunk in re.findall(r"--- (\S+)\n(.*?)(?=^--- |\Z)", diff, re.S | re.M):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != skipped) for skipped in "+-")
        source = (folder / name).read_text("utf-8")
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new), "utf-8")


@pytest.mark.slow
def test_an_option_a_loss_term_and_a_second_input_work_as_written(tmp_path):
    def call(*words):
        subprocess.run([sys.executable, *words], cwd=fork, check=True)

    fork, guide = tmp_path / "fork", (ROOT / "docs/forking.md").read_text("utf-8").split("## An option")[1]
    course.main(["fork", "--only", "4"])
    for diff in re.findall(r"```diff\n(.*?)```", guide, re.S):
        apply(diff, fork)
    training, sampling = (line.split()[1:] for line in re.findall(r"^python .*", guide, re.M))
    call(*training, *TINY)
    call(*training, *TINY, "--direction", "0", "--out", "runs/without")
    call(*sampling, "--animate")
    call(*sampling, "--until", "0", "--out", "still")

    ours, without = (torch.load(fork / f"runs/{name}/checkpoint.pt") for name in ("fork", "without"))
    assert ours["options"]["direction"] == 0.5 and ours["losses"][0, 0] > without["losses"][0, 0] + 0.2
    assert not ours["ema"]["source.weight"].equal(without["ema"]["source.weight"])
    assert json.loads((fork / "runs/fork/test/sampling.json").read_text())["until"] == 0.5
    assert contents(fork / "still/generated") != contents(fork / "runs/fork/test/generated")
    with pytest.raises(UserError, match="option direction"):
        sample.load(fork / "runs/fork")
