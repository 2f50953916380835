import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Conjugate, assert_same_draws, fit

from sgmcmc import SGLD, Gaussian, Posterior
from sgmcmc.cli.train import train
from sgmcmc.errors import StoreError


def sampled(directory, size=100, prior=None, **options):
    problem = Conjugate(size, outputs=2)
    problem.prior = prior or problem.prior
    return fit(problem.bayesian(), problem.loader(), SGLD(0.01), **{"steps": 10, "directory": directory} | options)


def test_runs_of_one_target_pool_as_chains():
    first, second = sampled("sweep/a", chains=2), sampled("sweep/b", seed=1)
    pooled = Posterior.load("sweep/a", "sweep/b")
    assert torch.equal(pooled.draws("weight"), torch.cat([first.draws("weight"), second.draws("weight")]))
    x = torch.randn(5, 2)
    expected = x @ pooled.draws("weight").mT
    torch.testing.assert_close(pooled.outputs(Conjugate(outputs=2).bayesian(), x), expected)
    torch.testing.assert_close(pooled.outputs(Conjugate(outputs=2).network(), x), expected)
    assert_same_draws(Posterior.load("sweep"), pooled)
    with pytest.raises(StoreError, match="same run"):
        Posterior.load("sweep/a", "sweep/a")


@pytest.mark.parametrize(
    ("change", "name"),
    [({"temperature": 0.5}, "temperature"), ({"size": 99}, "num_data"), ({"prior": Gaussian()}, "prior")],
)
def test_runs_of_different_targets_do_not(change, name):
    sampled("a"), sampled("b", **change)
    with pytest.raises(StoreError, match=f"different targets.*{name}"):
        Posterior.load("a", "b")


def test_shards_are_bounded_and_damage_is_named(monkeypatch):
    monkeypatch.setattr("sgmcmc.runs.store.SHARD_BYTES", 100)
    shards = sampled("run").runs[0].shards
    assert [len(draws) for _, draws in shards] == [3, 3, 2]
    shards[2][0].write_bytes(b"not a shard")
    with pytest.raises(StoreError, match=f"{shards[2][0].name} is missing or damaged"):
        Posterior.load("run")
    shards[1][0].unlink()
    with pytest.raises(StoreError, match=f"{shards[1][0].name} is missing"):
        Posterior.load("run")
    Path("run/samples/manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(StoreError, match="upgrade"):
        Posterior.load("run")
    with pytest.raises(StoreError, match="not a run folder"):
        Posterior.load("nowhere")


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored_runs").glob("format-*/")), ids=lambda path: path.name)
def test_a_stored_run_of_every_format_opens_and_goes_on(stored):
    shutil.copytree(stored, "run")
    before = Posterior.load("run")
    recorded = json.loads(Path("run/summary.json").read_text())["parameters"]
    assert before.finished and before.draws("network.weight").shape == (2, 10, 1, 1)
    for name in ("intercept", "x", "sigma"):
        assert before.draws(name).mean().item() == pytest.approx(recorded[name]["mean"])
    train(["resume=run", "trainer.max_steps=400"])
    longer = Posterior.load("run")
    assert longer.num_draws > 10 and torch.equal(longer.draws("sigma")[:, :10], before.draws("sigma"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's units of memory")
def test_peak_memory_does_not_grow_with_the_samples():
    command = [sys.executable, ROOT / "scripts/peak_memory.py", "--width=1000", "--samples", "4", "60"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    few, many = (int(line.split()[-4]) for line in lines)
    assert many - few < 60  # MiB. The extra samples are 215.
