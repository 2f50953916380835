import errno
import io
import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Classifier, Conjugate, assert_same_draws, class_loader, fit

from sgmcmc import SGLD, Gaussian, Posterior
from sgmcmc.cli.train import train
from sgmcmc.errors import StoreError
from sgmcmc.runs import files, locks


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


@pytest.mark.parametrize("name", ["draws-000000000", "fixed"])
def test_a_file_whose_tail_is_zeroed_is_refused(name):
    fit(Classifier(), class_loader(), SGLD(0.01), steps=4, parameters="net.head.*")
    path = Path(f"run/samples/{name}.safetensors")
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(StoreError, match=f"{name}.*checksum"):
        Posterior.load("run")


@pytest.mark.parametrize("text", ["{}", "[]", "null", '{"format": "2"}', '{"format": 2}', '{"format": 2, "id'])
def test_a_damaged_manifest_is_named(text):
    Path("run/samples").mkdir(parents=True)
    Path("run/samples/manifest.json").write_text(text)
    with pytest.raises(StoreError, match=r"manifest\.json is missing or damaged"):
        Posterior.load("run")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_files_follow_the_umask_and_one_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    before = os.umask(0o027)
    sampled("run")
    os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("run").rglob("[!.]*.*")} == {0o640}
    opened = Path.open

    def denied(path, *arguments, **options):
        if path.suffix == ".safetensors":
            raise PermissionError(errno.EACCES, "Permission denied")
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", denied)
    with pytest.raises(StoreError, match="no permission"):
        Posterior.load("run")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
def test_a_new_name_is_synced_with_each_new_folder_above_it(monkeypatch):
    synced, path = [], Path("a/b/file")
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    files.write_text(path, "whole")
    expected = [(".", False), ("a", False), (path, False), ("a/b", True)]
    assert synced == [(Path(name).stat().st_ino, renamed) for name, renamed in expected]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_the_lock_of_a_killed_run_names_the_file_to_delete(code, monkeypatch):
    def missing(*arguments):
        raise OSError(code, "no flock here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", missing)
    held = locks.lock(Path("killed"))
    left = Path("run", Path(held.lock_file).name)
    held.release()
    left.parent.mkdir()
    left.write_text("4242\nanother-host\n")
    with pytest.raises(StoreError, match=f"Another process.*delete .*{re.escape(str(left))}\\.$"):
        sampled("run")
    left.unlink()
    assert sampled("run").finished


def test_two_fits_in_one_second_get_two_folders():
    assert len({sampled(None, steps=2).runs[0].directory for _ in range(3)}) == 3


def test_the_plan_counts_frozen_weights_and_the_checkpoint_and_prints_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    module = Classifier()
    module.backbone = torch.nn.Linear(1000, 1000)
    fit(module, class_loader(), SGLD(0.01), steps=4, parameters="net.head.*", verbose=True, directory="実行")
    planned = float(re.search(r"([\d.]+) MB in \?\?", sys.stdout.buffer.getvalue().decode("cp1252"))[1])
    assert planned == pytest.approx(sum(path.stat().st_size for path in Path().rglob("*.*")) / 1e6, rel=0.05)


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
@pytest.mark.processes
def test_peak_memory_does_not_grow_with_the_samples():
    script = ROOT / "scripts/benchmark_features.py"
    command = [sys.executable, script, "--peak-memory", "--width=1000", "--samples", "4", "60"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    few, many = (int(line.split()[-4]) for line in lines)
    assert many - few < 60  # MiB. The extra samples are 215.
