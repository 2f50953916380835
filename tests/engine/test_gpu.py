"""What is particular to a GPU. SGMCMC_TEST_ACCELERATOR=cuda runs all the other tests there too."""

import os
import random
import signal

import pytest
import torch
from helpers import Conjugate, StepByStep, assert_same_draws, bayesian_classifier, class_loader, fit, summary
from torch import nn

from sgmcmc import BAOAB, SGHMC, SGLD, SGNHT, BayesianModule, Cyclical, GaussianGamma, Normal
from sgmcmc.data.tensors import Batches, BatchOrder, Split
from sgmcmc.engine.recorded import replayed
from sgmcmc.engine.recorded.replayed import ReplayedSteps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture
def replays(monkeypatch):
    """The lengths of the blocks that were replayed. The host may not wait for the GPU inside one."""
    lengths, take = [], ReplayedSteps._take

    def watched(steps, count, hot, step=None):
        if not steps._ready:
            return take(steps, count, hot, step)
        lengths.append(count)
        steps.chain.step_sizes(count)  # Copied from the host, once in several hundred steps.
        with replayed._refusing_to_wait():
            return take(steps, count, hot)

    monkeypatch.setattr(ReplayedSteps, "_take", watched)
    return lengths


@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize("kernel", [SGLD(0.004), SGHMC(4e-4), SGNHT(4e-4), BAOAB(4e-4), None], ids=repr)
def test_replayed_steps_keep_the_target(kernel, chains, replays):
    problem = Conjugate(outputs=300)
    posterior = fit(problem.bayesian(), problem.loader(25), kernel, steps=2000, chains=chains, trainer=GPU)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.3) and sum(replays) > 1300


@pytest.mark.parametrize("options", [{}, {"chains": 2, "mass": "diagonal", "control_variates": True}], ids=str)
def test_replayed_steps_give_the_same_chain_as_plain_ones(options, replays):
    problem = Conjugate(40, 2)

    def run(directory, compile):
        module = BayesianModule(problem.network(), Normal(GaussianGamma(every=11)), GaussianGamma(every=7))
        plan = {"schedule": Cyclical(2, noise_throughout=False), "steps": 700, "samples": 9, "trainer": GPU}
        return fit(module, problem.loader(16), SGHMC(0.002), directory=directory, compile=compile, **plan, **options)

    assert_same_draws(run("plain", False), run("replayed", None), rtol=1e-3, atol=1e-4)
    assert sum(replays) > 400


def test_both_sources_give_the_same_chain(replays):
    problem = Conjugate(40, 3)

    def run(directory, *callbacks):
        loader = Batches(Split(problem.x.cuda(), problem.y.cuda()), 16, seed=0)
        loader.order = BatchOrder(40, 16, seed=0, device="cuda")
        options = {"steps": 100, "samples": 4, "directory": directory, "trainer": GPU | {"callbacks": callbacks}}
        return fit(problem.bayesian(), loader, SGHMC(0.003), **options)

    assert_same_draws(run("resident"), run("closure", StepByStep()), rtol=1e-4, atol=1e-5)
    assert sum(replays) > 80


@pytest.mark.parametrize("kernel", [SGHMC(0.01), None], ids=repr)
def test_a_replayed_run_with_dropout_resumes_bit_for_bit(kernel, replays, monkeypatch):
    def run(directory, **options):
        torch.manual_seed(len(options))
        options |= {"steps": 600, "chains": 2, "samples": 8, "directory": directory, "trainer": GPU}
        return fit(bayesian_classifier(GaussianGamma(every=30)), class_loader(), kernel, **options)

    unbroken, advance = run("unbroken"), ReplayedSteps.advance

    def interrupted(steps, stop):
        if steps.chain.step > 300:
            monkeypatch.setattr(ReplayedSteps, "advance", advance)
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(steps, min(stop, steps.chain.step + 7))

    monkeypatch.setattr(ReplayedSteps, "advance", interrupted)
    with pytest.raises(SystemExit):
        run("run")
    assert 300 < summary()["steps"] < 600 and replays
    assert_same_draws(run("run", ckpt_path="run/resume.ckpt"), unbroken)


@pytest.mark.parametrize(
    "factor", [lambda y: y.abs().max().item(), lambda y: random.random(), lambda y: torch.rand(())]
)
def test_a_model_that_cannot_be_recorded_takes_plain_steps(factor, replays, capsys):
    class Unrecordable(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 + 1e-9 * factor(x))

    problem = Conjugate()
    module = BayesianModule(Unrecordable(2, 200, bias=False), Normal(problem.sigma), problem.prior)
    posterior = fit(module, problem.loader(25), SGHMC(4e-4), steps=1000, burn_in=0.4, trainer=GPU, verbose=True)
    assert problem.matches(posterior) and not replays and "Steps are not compiled" in capsys.readouterr().out
