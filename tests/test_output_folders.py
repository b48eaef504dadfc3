"""Outputs never pass for data, a user's own files stay where they are, and an interruption loses nothing."""

import json
import shutil
from itertools import count

import pytest
import torch
from conftest import contents, fit

from stochflow import UserError, sample, tasks
from stochflow.run import checkpoints
from stochflow.translate import outputs


def translate(run, *flags, out="out"):
    sample.main([str(run), "--out", str(out), "--steps", "1", *map(str, flags)])


def test_outputs_and_runs_are_kept_out_of_the_data(folder, tmp_path):
    run = fit("--data", folder, "--out", folder / "run")
    with pytest.raises(UserError, match="would pass for data"):
        translate(run, "--input", folder / "testA", out=folder / "trainB/new")
    with pytest.raises(UserError, match="would pass for data"):
        fit("--data", folder, "--out", folder / "trainA/run")
    before = tasks.load(tasks.configure({"data": str(folder)}))["train"]["target"].names
    translate(run)
    for ours in (run, tmp_path / "out"):
        shutil.copytree(ours, folder / "trainB" / ours.name)
    assert tasks.load(tasks.configure({"data": str(folder)}))["train"]["target"].names == before


def test_only_what_sampling_wrote_moves_to_earlier(run, tmp_path):
    data, out = run.parent / "data", tmp_path / "out"
    translate(run, "--input", data / "testA")
    shutil.copytree(data / "testB", out / "target")
    for name in ("generated/.DS_Store", "flow.gif"):
        (out / name).touch()
    translate(run, "--input", data / "testA", "--seed", 1)
    assert contents(out / "target") == contents(data / "testB") and (out / "earlier/1/generated/0.png").exists()
    assert (out / "flow.gif").exists()
    with pytest.raises(UserError, match="target is not from an earlier sampling"):
        translate(run)
    shutil.copy(data / "testB/0.png", out / "generated/mine.png")
    with pytest.raises(UserError, match="generated is not from an earlier sampling"):
        translate(run, "--input", data / "testA")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])  # the second stands for a kill
def test_an_interrupted_translation_keeps_its_files_and_goes_on(stop, run, tmp_path, monkeypatch):
    inputs, calls, write = run.parent / "data/trainA", count(1), outputs.write_image

    def interrupted(*arguments):
        path = write(*arguments)
        if next(calls) in (4, 7):
            path.write_bytes(b"half a file")
            raise stop
        return path

    translate(run, "--input", inputs, out="whole")
    whole = contents(tmp_path / "whole/generated")
    monkeypatch.setattr(outputs, "write_image", interrupted)
    for done in (3, 5):
        with pytest.raises(stop):
            translate(run, "--input", inputs)
        kept = contents(tmp_path / ("out/generated" if stop is KeyboardInterrupt else "out/.unfinished/generated"))
        assert len(kept) == done and kept.items() <= whole.items()
    translate(run, "--input", inputs)
    assert next(calls) == 1 + len(whole) + 2 and contents(tmp_path / "out/generated").keys() == whole.keys()
    assert "unfinished" not in json.loads((tmp_path / "out/sampling.json").read_text())
    assert not (tmp_path / "out/earlier").exists() and not (tmp_path / "out/.unfinished").exists()


def test_another_translation_does_not_go_on_from_an_interrupted_one(run, tmp_path, monkeypatch):
    inputs, calls, write = run.parent / "data/testA", count(1), outputs.write_image

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(outputs, "write_image", interrupted)
    with pytest.raises(KeyboardInterrupt):
        translate(run, "--input", inputs, "--noise", 2)
    translate(run, "--input", inputs)
    translate(run, "--input", inputs, out="whole")
    assert contents(tmp_path / "out/generated") == contents(tmp_path / "whole/generated")
    assert len(contents(tmp_path / "out/earlier/1/generated")) == 2


def test_a_run_from_a_device_with_another_memory_layout_resumes_alike(folder, tmp_path):
    fit("--data", folder, "--out", "here")
    checkpoint = checkpoints.load(shutil.copytree(tmp_path / "here", tmp_path / "moved"))
    for moments in checkpoint["optimiser"]["state"].values():  # as on a Mac
        moments |= {name: moment.contiguous() for name, moment in moments.items()}
    checkpoints.save(tmp_path / "moved", checkpoint)
    here, moved = (checkpoints.load(fit("--data", folder, "--out", name, "--steps", 9)) for name in ("here", "moved"))
    torch.testing.assert_close(moved["model"], here["model"], rtol=0, atol=0)
