import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    QUIET,
    Classifier,
    Conjugate,
    assert_same_draws,
    bayesian_classifier,
    class_data,
    class_loader,
    fit,
    summary,
)
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from sgmcmc import SGHMC, SGLD, SGNHT, Categorical, Cyclical, Gaussian, GaussianGamma, Posterior
from sgmcmc.data.tensors import Batches, Split
from sgmcmc.engine.chain import Chain
from sgmcmc.errors import SettingError, StoreError
from sgmcmc.runs import store

CHECKPOINT = "run/resume.ckpt"
pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished")


class Augmented(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] + 0.1 * (random.random() + np.random.rand()), batch[1]), batch_idx)


def sample(kind, directory="run", **options):
    """Four steps an epoch; cycles, dropout, BatchNorm, Gibbs steps, a learned mass and validation."""
    pl.seed_everything(5 if "ckpt_path" in options else 1, verbose=False)
    prior = GaussianGamma(every=3)
    settings = {
        "schedule": Cyclical(2, exploration=0.4, noise_throughout=False),
        "samples": 8,
        "epochs": 10,
        "mass": "diagonal",
    }
    if kind == "kronecker":
        options |= {"steps": 100, "mass": "kronecker", "chains": 2, "samples": 8}
        return fit(bayesian_classifier(prior), class_loader(), None, directory=directory, **options)
    if kind == "own batches":
        with patch("sgmcmc.adapt.choices.KRONECKER_STEPS", 0):
            posterior = fit(Augmented(), class_loader(), None, steps=100, samples=8, directory=directory, **options)
        assert "kronecker" in posterior.summary["chosen"]
        return posterior
    if kind.startswith("auto"):
        module, loader = (
            (bayesian_classifier(prior), class_loader())
            if kind == "auto"
            else (Conjugate(outputs=2).bayesian(), Conjugate(60, 2).loader(16))
        )
        return fit(module, loader, None, steps=40, directory=directory, **options)
    if kind == "resident":
        module, loader, settings = bayesian_classifier(prior), class_loader(), settings | {"chains": 2}
    else:
        module, settings = Augmented(), settings | {"prior": prior, "likelihood": Categorical()}
        generator = torch.Generator().manual_seed(0) if kind == "own generator" else None
        loader = (
            Batches(Split(*class_data().tensors), 16, 0) if kind == "stateful" else class_loader(generator=generator)
        )
    return fit(
        module,
        loader,
        **{"kernel": SGNHT(0.01), "val": class_loader(), "directory": directory} | settings | options,
    )


@pytest.fixture
def at_step(monkeypatch):
    """Arrange for something to happen once, in the middle of a given step."""

    def arrange(step, action):
        end_step, pending = Chain.end_step, [action]

        def interrupted(chain, count=1):
            if chain.step + 1 == step and pending:
                pending.pop()()
            end_step(chain, count)

        monkeypatch.setattr(Chain, "end_step", interrupted)
        monkeypatch.setattr("sgmcmc.engine.recorded.replayed.LONGEST", 1)
        monkeypatch.setattr("sgmcmc.lightning.resident.BLOCK_SECONDS", 0)

    return arrange


def interrupt(at_step, kind, step, number=signal.SIGTERM):
    at_step(step, lambda: os.kill(os.getpid(), number))
    with pytest.raises(SystemExit) as stop:
        sample(kind)
    assert stop.value.code == 128 + number and (summary()["status"], summary()["steps"]) == (
        "interrupted",
        step,
    )


@pytest.mark.parametrize(
    ("kind", "step"),
    [(kind, step) for kind in ("resident", "stateful") for step in (3, 12, 17, 30, 40)]
    + [("stateless", 4), ("stateless", 16), ("own generator", 16)]
    + [("kronecker", 7), ("kronecker", 15), ("kronecker", 25), ("own batches", 16), ("own batches", 52)]
    + [("auto", 1), ("auto", 7), ("auto", 30), ("auto on a Gaussian", 3), ("auto on a Gaussian", 30)],
)
def test_an_interrupted_run_resumes_bit_for_bit(kind, step, at_step, capsys):
    unbroken = sample(kind, "unbroken")
    interrupt(at_step, kind, step, signal.SIGINT if step % 2 else signal.SIGTERM)
    assert CHECKPOINT in capsys.readouterr().err
    assert_same_draws(sample(kind, ckpt_path=CHECKPOINT), unbroken)
    assert summary()["status"] == "complete" and summary()["gradients"] == summary("unbroken")["gradients"]
    assert summary()["metrics"] == pytest.approx(summary("unbroken")["metrics"], rel=1e-5)


def test_from_mid_epoch_a_stateless_loader_keeps_the_sample_count(at_step):
    interrupt(at_step, "stateless", 14)
    assert torch.equal(sample("stateless", ckpt_path=CHECKPOINT).steps, sample("stateless", "unbroken").steps)


def test_lightnings_own_epoch_checkpoint_resumes_too():
    saving = pl.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    unbroken = sample("stateless", trainer={"callbacks": [saving], "enable_checkpointing": True})
    shutil.copytree("run", "cut")
    for shard, draws in unbroken.runs[0].shards:
        if draws.start >= 4:
            Path("cut/samples", shard.name).unlink()
    assert_same_draws(sample("stateless", "cut", ckpt_path="saved/epoch=4.ckpt"), unbroken)


@pytest.mark.parametrize("kind", ["resident", "stateful"])
def test_after_a_full_disk_the_samples_are_whole_and_none_is_skipped_or_repeated(kind, at_step, monkeypatch):
    unbroken, save_file = sample(kind, "unbroken"), store.save_file

    def full(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(29, lambda: monkeypatch.setattr(store, "save_file", full))
    with pytest.raises(StoreError, match="No space left"):
        sample(kind)
    with pytest.warns(UserWarning, match="unfinished: it has 4 of 8"):
        assert not Posterior.load("run").finished  # Its checkpoint, from the first step, is older than these.
    monkeypatch.setattr(store, "save_file", save_file)
    assert_same_draws(sample(kind, ckpt_path=CHECKPOINT), unbroken)


@pytest.mark.parametrize("kind", ["resident", "stateless"])
def test_a_finished_run_is_extended_in_a_moved_folder(kind):
    before = sample(kind, "first").draws(sample(kind, "names").names[0])
    shutil.move("first", "run")
    longer = sample(kind, None, epochs=15, ckpt_path=CHECKPOINT)
    assert longer.finished and longer.steps[0].tolist() == [11, 14, 17, 20, 31, 34, 37, 40, 51, 54, 57, 60]
    assert torch.equal(longer.draws(longer.names[0])[:, :8], before)
    assert longer.runs[0].column("draw/cycle").tolist() == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"temperature": 0.5}, "temperature"),
        ({"prior": Gaussian()}, "prior"),
        ({"num_data": 61}, "num_data"),
        ({"parameters": "net.head.*"}, "parameters"),
        ({"schedule": Cyclical(3)}, "schedule"),
        ({"kernel": SGLD(0.01)}, "kernel"),
        ({"seed": 1}, "seed"),
        ({"samples": 5}, "samples"),
        ({"epochs": 9}, "cut"),
    ],
)
def test_resuming_with_another_target_or_plan_is_refused(change, name, at_step):
    interrupt(at_step, "stateless", 12)
    with pytest.raises(SettingError, match=name):
        sample("stateless", ckpt_path=CHECKPOINT, **change)
    assert sample("stateless", ckpt_path=CHECKPOINT).finished


def test_a_new_lr_is_taken_and_recorded(at_step):
    interrupt(at_step, "resident", 20)
    sizes = sample("resident", ckpt_path=CHECKPOINT, kernel=SGNHT(0.001)).runs[0].column("draw/step_size")
    torch.testing.assert_close(sizes[4:], sizes[:4] / 10)


def test_runs_never_mix():
    first = sample("resident").draws("head.bias")
    with pytest.raises(StoreError, match="already holds a run"):
        sample("resident", seed=1)
    sample("resident", "other")
    with pytest.raises(StoreError, match="not in other"):
        sample("resident", "other", ckpt_path=CHECKPOINT)
    assert torch.equal(Posterior.load("run").draws("head.bias"), first) and summary()["status"] == "complete"


def test_two_processes_cannot_write_one_run():
    code = "import pathlib, sgmcmc.runs.locks as f; held = f.lock(pathlib.Path('run')); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(StoreError, match="Another process"):
            sample("resident")
        holder.communicate(b"\n")
    assert sample("resident").finished


def test_an_ordinary_checkpoint_is_no_chain():
    trainer = pl.Trainer(max_steps=1, **QUIET)
    trainer.fit(Classifier(), class_loader())
    trainer.save_checkpoint("trained.ckpt")
    with pytest.raises(SettingError, match="not a Sampler's checkpoint"):
        fit(Classifier(), class_loader(), SGHMC(0.01), steps=5, ckpt_path="trained.ckpt")


def test_a_trainer_that_stops_early_does_not_look_finished():
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=1)
    assert not sample("stateless", trainer={"callbacks": [stopping]}).finished
    assert summary()["status"] == "stopped"


def hparams_row(folder):
    events = EventAccumulator(str(folder)).Reload()
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    row = HParamsPluginData.FromString(content).session_start_info.hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in row.items()}


@pytest.mark.parametrize("from_hydra", [False, True])
def test_hyperparameters_of_any_type_resume_and_share_the_samplers_latest_row(from_hydra):
    class Remembering(Classifier):
        def __init__(self):
            super().__init__()
            config = OmegaConf.create({"net": {"width": 8}}, flags={"struct": True})
            self.save_hyperparameters(config if from_hydra else {"net": {"width": 8}, "a": Path(), "b": np.float64(1)})

    for epochs, checkpoint in [(1, None), (2, CHECKPOINT)]:
        trainer = {"logger": pl.loggers.TensorBoardLogger("run", name="", version="")}
        assert fit(Remembering(), class_loader(), SGHMC(0.01), epochs=epochs, ckpt_path=checkpoint, trainer=trainer)
        assert hparams_row("run").items() >= {"steps": 4 * epochs, "sampler": "SGHMC", "net/width": 8}.items()


def test_a_damaged_checkpoint_is_refused(at_step):
    interrupt(at_step, "resident", 20)
    weight = torch.load(CHECKPOINT)["state_dict"]["network.head.weight"].numpy().tobytes()
    Path(CHECKPOINT).write_bytes(Path(CHECKPOINT).read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(StoreError, match=r"resume\.ckpt.*checksum"):
        sample("resident", ckpt_path=CHECKPOINT)


@pytest.fixture
def slurm_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("sgmcmc.lightning.interrupts.REQUEUE_SECONDS", 0.3)
    return monkeypatch


def test_a_preempted_job_is_saved_and_then_requeued(at_step, slurm_job):
    """Slurm sends SIGTERM, and a moment later the signal on which submitit's handler requeues and exits."""
    unbroken = sample("resident", "unbroken")
    slurm_job.setattr("sgmcmc.lightning.interrupts.REQUEUE_SECONDS", 30)

    def preempt():
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR2]).start()

    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(f"requeued at {summary()['steps']}"))
    at_step(17, preempt)
    with pytest.raises(SystemExit, match="requeued at 17"):
        sample("resident")
    signal.signal(signal.SIGUSR2, before)
    assert_same_draws(sample("resident", ckpt_path=CHECKPOINT), unbroken)


@pytest.mark.parametrize("kind", ["resident", "stateful"])
def test_lightnings_own_requeue_changes_no_sample(kind, at_step, slurm_job):
    unbroken, commands = sample(kind, "unbroken"), []
    for name in ("SLURM_NTASKS", "SLURM_NNODES"):
        slurm_job.setenv(name, "1")
    slurm_job.setattr("pytorch_lightning.trainer.connectors.signal_connector.call", commands.append)
    interrupt(at_step, kind, 17, signal.SIGUSR1)
    assert commands == [["scontrol", "requeue", "7"]]
    assert_same_draws(sample(kind), unbroken)  # Lightning finds the checkpoint that it made.
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
