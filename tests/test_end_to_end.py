"""The commands as users type them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, contents, fit, save_png
from stochflow.experiments import common

from course import __main__ as course
from stochflow import UserError, cli, devices, read_image, sample, train
from stochflow.run import checkpoints


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.mark.parametrize("line", ["train.py --data nowhere", "sample.py nowhere --out x", "metrics.py --inception v4"])
def test_a_mistake_ends_in_one_line(line):
    script, *arguments = line.split()
    result = call(sys.executable, ROOT / script, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


def test_the_next_command_survives_a_shell(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["code/train.py"])
    fit("--data", folder, "--vae", "none", "--steps", 1, "--out", "my $run's")
    words = shlex.split(capsys.readouterr().out.split("Next:")[1])
    assert words == ["python", "code/sample.py", "my $run's", "--out", "my $run's/test"]


def test_a_script_in_a_package_names_the_top_levels(monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(ROOT / "baselines/ddib.py")])
    assert shlex.split(cli.command("metrics", "out")) == ["python", str(ROOT / "metrics.py"), "out"]


@pytest.mark.skipif(devices.pick().type == "cpu", reason="needs CUDA or MPS")
def test_a_run_from_an_accelerator_samples_alike_on_the_cpu(run, monkeypatch):
    def generated():
        return sample.load(run)(read_image(run.parent / "data/testA/0.png"), steps=4).astype(int)

    there = generated()
    monkeypatch.setattr(devices, "pick", lambda: torch.device("cpu"))
    torch.testing.assert_close(there, generated(), atol=2, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_command_does_what_the_scripts_do(way, folder, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    if way == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", source, check=True)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            call("git", *words.split(), cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "env", check=True)
    call("env/bin/pip", "install", "--no-deps", package, check=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    installed = (next(site.glob("stochflow-*.dist-info")) / "RECORD").read_text().splitlines()
    assert all(line.startswith(("stochflow/", "stochflow-", "../../../bin/stochflow,")) for line in installed)
    assert (site / "stochflow/train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # torch and the rest, from this environment
    shutil.rmtree(source)

    for name in ("metrics", "data", "train", "sample"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    trained = call("env/bin/stochflow", "train", *TINY, "--data", folder, "--out", "run", check=True)
    assert "stochflow sample run --out run/test" in trained.stdout
    call("env/bin/stochflow", "sample", "run", "--out", "installed", "--steps", 2, check=True)
    sample.main([str(fit("--data", folder)), "--out", "scripts", "--steps", "2"])
    assert contents(tmp_path / "installed/generated") == contents(tmp_path / "scripts/generated")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    shutil.copytree("run", "runs/mine")
    shutil.copy(folder / "testA/0.png", "field.png")
    arrays = "import torch\ntorch.manual_seed(0)\nsources, targets = torch.randint(256, (2, 12, 8, 8, 3)).byte()\n"
    loading = re.sub(r"stochflow.fit.*# or ", "", example).replace("from-arrays", "loaded")
    fitting = arrays + example.replace("two_stage=", "steps=6, width=8, two_stage=")
    for code in (fitting, loading):
        shown = call("env/bin/python", "-c", code + "print(translated.shape, translated.dtype)", check=True)
        assert shown.stdout.splitlines()[-1] == "(8, 8, 3) uint8"
    assert shown.stdout == "(8, 8, 3) uint8\n"  # a loaded flow prints nothing of its own
    assert "usage:" in call("env/bin/stochflow", "experiments.compare", "--help", check=True).stdout
    scored = call("env/bin/stochflow", "metrics", "installed", "--inception", "torchvision", "--json", check=True)
    assert json.loads(scored.stdout)["n_generated"] == 4


@pytest.mark.slow
@pytest.mark.skipif("STOCHFLOW_TEST_DATA" not in os.environ, reason="set STOCHFLOW_TEST_DATA to a folder with sdss/")
def test_a_short_run_beats_doing_nothing_on_real_galaxies(tmp_path):
    data = Path(os.environ["STOCHFLOW_TEST_DATA"]) / "sdss"
    run = train.main(["--data", str(data), "--size", "32", "--two-stage", "--steps", "500"])
    sample.main([str(run), "--out", "val", "--split", "val", "--steps", "10"])
    scores = common.scores_of(tmp_path / "val", "torchvision")
    assert scores["fid"] < 0.8 * scores["fid_source"]
    assert scores["matched"] >= 0.9


@pytest.mark.slow
def test_the_forking_guide_works_as_written(tmp_path):
    course.main(["fork", "--only", "4"])
    guide = (ROOT / "docs/forking.md").read_text()
    *changes, dataset, vectors = re.findall(r"```python\n(.*?)```", guide, re.S)
    for lines in changes:
        table = re.search(r"^(\w+)\[", lines, re.M)[1]
        path = tmp_path / "fork" / {"NETWORKS": "unet.py", "ODE_SOLVERS": "sample.py"}.get(table, "interpolants.py")
        path.write_text(re.sub(rf"^{table}\b.*\n", rf"\g<0>{lines}", path.read_text(), count=1, flags=re.M))
    (tmp_path / "fork/stochflow/tasks/daynight.py").write_text(dataset)
    for i in range(20):
        for time, level in [("day", 200), ("night", 30)]:
            save_png(tmp_path / f"fork/DIR/{i}_{time}.png", (level + torch.randint(20, (32, 32))).byte().numpy())
    training, sampling = (line.split()[1:] for line in re.findall(r"^python .*", guide, re.M)[:2])
    call(sys.executable, *training, *TINY, cwd="fork", check=True)
    call(sys.executable, *sampling, cwd="fork", check=True)
    assert json.loads((tmp_path / "fork/runs/daynight/test/sampling.json").read_text())["nfe"] == 20
    assert read_image(next(tmp_path.glob("fork/runs/daynight/test/generated/*"))).mean() < 60
    with pytest.raises(UserError, match="--gamma late, which this code lacks"):
        sample.load(tmp_path / "fork/runs/daynight")

    checkpoint = checkpoints.load(tmp_path / "fork/runs/daynight")
    assert {name.split(".")[0] for name in checkpoint["ema"]} == {"layers"}
    for flag, default in [("--path", "linear"), ("--weighting", "uniform")]:  # each is stored, and changes the loss
        assert checkpoint["options"][flag[2:]] != default
        call(sys.executable, *training, *TINY, flag, default, "--out", default, cwd="fork", check=True)
        assert not checkpoints.load(tmp_path / "fork" / default)["losses"].allclose(checkpoint["losses"], rtol=0.01)

    exec(vectors, found := {})
    torch.testing.assert_close(found["moved"].mean(0), found["targets"].mean(0), atol=0.25, rtol=0)
    torch.testing.assert_close(found["moved"].std(0), found["targets"].std(0), atol=0.1, rtol=0)
