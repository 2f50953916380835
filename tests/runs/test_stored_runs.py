"""Runs that release 0.1 wrote, with what it predicted from them and how it went on with them."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, summary

from sgmcmc import Categorical, Posterior
from sgmcmc.cli.predict import predict
from sgmcmc.cli.train import train

STORED = ROOT / "tests/stored_runs/release-0.1"
RUNS = sorted(path.parent.name for path in STORED.glob("*/expected.json"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def copies(own_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def own_module():
    return runpy.run_path(ROOT / "tests/stored_runs/own_module.py")


def expected(run):
    return json.loads(Path(run, "expected.json").read_text())


def numbers(path):
    with Path(path).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [float(row[name]) for row in rows for name in ("mean", "sd", "aleatoric", "epistemic", "q05", "q95")]


@pytest.mark.parametrize("run", sorted(path.parent.name for path in STORED.glob("*/predicted.csv")))
def test_it_predicts_as_it_did(run):
    predict([run, "new.csv", "--out", "now.csv"])
    assert numbers("now.csv") == pytest.approx(numbers(f"{run}/predicted.csv"), rel=1e-4)


def test_so_does_a_run_made_in_python():
    program, run = own_module(), "own-module-sampling"
    found = Posterior.load(run).predict(program["Classifier"](), program["INPUTS"][:3], Categorical())
    torch.testing.assert_close(found.probabilities.float(), torch.tensor(expected(run)["probabilities"]))


@pytest.mark.parametrize("run", RUNS)
def test_it_resumes_as_it_would_have(run):
    before = Posterior.load(run)
    kept = {name: before.draws(name) for name in before.names if before.num_draws}
    if run.startswith("own-module"):
        own_module()["fit"](run, f"{run}/resume.ckpt")
    else:
        train([f"resume={run}"])
    after = Posterior.load(run)
    assert after.finished and summary(run)["status"] == "complete" and after.steps[0].tolist() == expected(run)["steps"]
    assert all(torch.equal(after.draws(name)[:, : before.num_draws], draws) for name, draws in kept.items())
    means = {name: after.draws(name).mean().item() for name in after.names}
    assert means == pytest.approx(expected(run)["means"], abs=1e-3)


def test_a_sweep_goes_on_with_its_finished_unfinished_and_unstarted_runs():
    runs = [f"sweep/linear_regression_sghmc_seed={seed}" for seed in range(3)]
    finished, begun = summary(runs[0]), Posterior.load(runs[1]).draws("area")
    train(["resume=sweep"])
    assert summary(runs[0]) == finished and [summary(run)["status"] for run in runs] == ["complete"] * 3
    assert torch.equal(Posterior.load(runs[1]).draws("area")[:, :4], begun)
    assert Posterior.load("sweep").draws("area").shape == (6, 8)
