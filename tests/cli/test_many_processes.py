"""DDP on two gloo ranks, and Hydra's launchers."""

import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Conjugate, assert_same_draws, summary

from sgmcmc import Posterior
from sgmcmc.cli import ranks
from sgmcmc.cli.train import train
from sgmcmc.errors import SgmcmcError

pytestmark = pytest.mark.processes
JOB = ["sampler=sghmc", "sampler.chains=1", "trainer.max_steps=60", "data.batch_size=10", "model.prior=gaussian_gamma"]
STRANGER = """
import os, signal, sys, pytorch_lightning as pl, torch
from helpers import Conjugate, Regression, fit
from sgmcmc import SGHMC

class Preempted(Regression):
    def on_train_batch_start(self, batch, index):
        if self.global_rank == 1 and self.global_step == 290 and "first" in sys.argv:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_fit_end(self):
        torch.save(self.linear.weight, f"rank{self.global_rank}.pt")

problem = Conjugate()
trainer = {"strategy": "ddp", "devices": 2}
checkpoint = None if "first" in sys.argv else "run/resume.ckpt"
options = {"steps": 700, "prior": problem.prior, "trainer": trainer, "ckpt_path": checkpoint}
fit(Preempted(problem), problem.loader(16), SGHMC(4e-4), **options)
"""


def command(*arguments, program=(sys.executable, ROOT / "train.py")):
    subprocess.run([*program, *arguments], check=True, timeout=240)


def test_two_ranks_stop_together_resume_and_give_the_conjugate_posterior(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("theirs.py").write_text(STRANGER)
    assert subprocess.run([sys.executable, "theirs.py", "first"], timeout=240).returncode
    assert (summary()["status"], summary()["steps"]) == ("interrupted", 300)
    subprocess.run([sys.executable, "theirs.py"], check=True, timeout=240)
    posterior, problem = Posterior.load("run"), Conjugate()
    assert problem.matches(posterior), problem.found
    assert (posterior.target["num_data"], posterior.num_draws, len(posterior.steps.unique())) == (100, 200, 200)
    assert torch.equal(torch.load("rank0.pt"), torch.load("rank1.pt"))


def test_a_ddp_sweep_gives_a_single_processs_chain_and_goes_on_past_a_diverged_run():
    job = [argument for argument in JOB if "chains" not in argument]  # The model's usual 16 give way.
    sweep = ["-m", *job, "sampler.kernel.lr=1e6,0.005", "launcher=joblib", "hydra.sweep.dir=sweep"]
    installed = shutil.which("sgmcmc", path=sysconfig.get_path("scripts"))
    arguments = [installed, "train", *sweep, "trainer=ddp", "trainer.accelerator=cpu"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=240)  # An orphan would hold the pipes.
    assert done.returncode == 1 and "Not every run" in done.stderr and "Traceback" not in done.stderr, done.stderr
    train([*JOB, "sampler.kernel.lr=0.005", "hydra.run.dir=alone"])
    good, diverged = sorted(Path("sweep").glob("*/"))
    assert_same_draws(Posterior.load(good), Posterior.load("alone"), rtol=1e-6, atol=1e-8)
    assert summary(good)["metrics"] == pytest.approx(summary("alone")["metrics"])
    assert summary(diverged)["status"] == "diverged" and not Path("logs").exists()


@pytest.mark.parametrize(
    "launcher", [["launcher=joblib"], ["hydra/launcher=submitit_local"]], ids=["joblib", "submitit"]
)
def test_launchers_spread_chains_and_continue_an_unfinished_one(launcher):
    """A requeued job is the same call on the same folder, as the first job is here."""
    train(["-m", *JOB, "seed=range(1)", "hydra.sweep.dir=sweep"])
    first = Posterior.load("sweep").draws("x")
    longer = [argument.replace("=60", "=90") for argument in JOB]
    command("-m", *longer, *launcher, "seed=0,1", "hydra.sweep.dir=sweep")
    resumed = Posterior.load("sweep/linear_regression_sghmc_seed=0")
    assert torch.equal(resumed.draws("x")[:, :48], first) and resumed.steps.max() == 90
    with pytest.warns(UserWarning, match="Pooling uses the first 72"):
        assert Posterior.load("sweep").draws("x").shape == (2, 72)


WITH_WORKERS = """
import pytorch_lightning as pl
from helpers import class_loader

class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return class_loader(num_workers=1)
"""


def test_their_loaders_workers_start_under_joblib(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    files = {"model/theirs.yaml": "_target_: helpers.Classifier", "data/theirs.yaml": "_target_: theirs.Data"}
    for name, text in (files | {"theirs.py": WITH_WORKERS}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    job = ["model=theirs", "data=theirs", "sampler=sgld", "trainer.max_epochs=1"]
    command("-m", "--config-dir", ".", *job, "launcher=joblib", "hydra.sweep.dir=sweep")
    assert Posterior.load("sweep").finished


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("from sgmcmc.errors import StoreError; raise StoreError('full')", SgmcmcError, "^full$"),
        ("1 / 0", RuntimeError, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", SgmcmcError, "Rank 1 was killed"),
    ],
)
def test_a_rank_that_fails_is_named_and_one_that_waits_for_it_is_ended(code, error, message, monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 0)
    work = partial(exec, f"import os, time\nif os.environ['LOCAL_RANK'] == '0': time.sleep(600)\n{code}")
    with pytest.raises(error, match=message):
        ranks.run_on(2, work)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_ddp_notebook_hands_the_summary_and_the_folder_back():
    code = """
import pytorch_lightning as pl
from helpers import QUIET, Classifier, class_loader, summary
from sgmcmc import SGLD, Sampler

sampler = Sampler(SGLD(0.01), verbose=False)
trainer = pl.Trainer(max_steps=6, strategy="ddp_notebook", devices=2, callbacks=[sampler], **QUIET)
trainer.fit(Classifier(), class_loader())
assert sampler.summary["steps"] == 6 and sampler.summary["verdict"] == summary(sampler.directory)["verdict"]
"""
    command("-c", f"import sys; sys.path.append({str(ROOT / 'tests')!r}){code}", program=[sys.executable])


def test_the_slurm_config_composes(capsys):
    train(["launcher=slurm", "--cfg", "hydra", "--package", "hydra.launcher"])
    assert "SlurmLauncher" in capsys.readouterr().out
