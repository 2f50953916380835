"""Gaussian(std="auto"): what it learns, that it is then frozen, and what it pools with."""

import ast
import re

import pytest
import torch
from helpers import Conjugate, assert_same_draws, class_loader, fit
from torch import nn

from sgmcmc import (
    MCLMC,
    SGD,
    SGHMC,
    SWAG,
    VI,
    BayesianModule,
    Categorical,
    Cyclical,
    Gaussian,
    Normal,
    Posterior,
    SgmcmcError,
)
from sgmcmc.cli.train import train
from sgmcmc.engine.chain import Chain
from sgmcmc.runs.store import Reader

pytestmark = pytest.mark.filterwarnings("ignore:The verdict")


def scales(directory="run"):
    return ast.literal_eval(re.search(r"std=(\(.*?\))", Reader(directory).manifest["learned_prior"])[1])


@pytest.mark.parametrize(
    ("std", "kernel", "batch_size", "mass"),
    [(0.1, None, 20, "kronecker"), (5.0, None, 20, "kronecker"), (0.2, None, 400, None), (0.1, SGHMC(2e-3), 50, None)],
)
def test_it_finds_the_scale_that_made_the_data_and_samples_under_it(std, kernel, batch_size, mass):
    problem = Conjugate(size=400, outputs=100, sigma=1.0, prior_std=std)
    module = BayesianModule(problem.network(), Normal(problem.sigma), Gaussian("auto"))
    posterior = fit(
        module, problem.loader(batch_size), kernel, steps=1200, burn_in=0.5, chains=2, mass=mass, samples=30
    )
    (found,) = scales()
    assert abs(found / std - 1) < 3 / 400**0.5 + 0.05  # Three standard errors for 200 weights, and the rounding.
    problem.precision = problem.x.T @ problem.x / problem.sigma**2 + torch.eye(2) / found**2
    problem.mean = torch.linalg.solve(problem.precision, problem.x.T @ problem.y / problem.sigma**2).T
    assert problem.matches(posterior, bias=0.06), problem.found
    assert not problem.matches(posterior, temperature=1.3, bias=0.06)


def network_run(prior, kernel=None, seed=0, **options):
    torch.manual_seed(seed)
    module = BayesianModule(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), Categorical(), prior)
    options = {"steps": 200, "chains": 2, "samples": 4, "seed": seed} | options
    return fit(module, class_loader(), kernel, **options)


def test_it_is_the_default_for_a_network_under_auto_alone():
    network_run(None)
    assert len(scales()) == 2
    for name, arguments in {"given": [Gaussian()], "sghmc": [None, SGHMC(0.01)]}.items():
        network_run(*arguments, directory=name)
        manifest = Reader(name).manifest
        assert manifest["target"]["prior"] == "Gaussian(std=1.0, mean=0.0)" and "learned_prior" not in manifest


def test_other_scales_do_not_pool_and_the_printed_prior_does():
    network_run(None, directory="first"), network_run(None, seed=1, directory="second")
    with pytest.raises(SgmcmcError, match=re.escape(f"std={scales('first')}")):
        Posterior.load("first", "second")
    network_run(Gaussian(list(scales("first"))), seed=1, directory="third")
    assert Posterior.load("first", "third").num_chains == 4


class Stop(Exception):
    pass


@pytest.mark.parametrize("stop", [37, 150])
def test_a_resumed_run_learns_the_same_scales(stop, monkeypatch):
    whole = network_run(None, directory="whole")
    advance = Chain.advance

    def failing(chain):
        if chain.step == stop:
            raise Stop
        advance(chain)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Chain, "advance", failing)
        patch.setattr("sgmcmc.lightning.resident.BLOCK_SECONDS", 0)
        network_run(None, checkpoint_seconds=0)
    assert_same_draws(whole, network_run(None, ckpt_path="run/resume.ckpt"))
    assert scales() == scales("whole")


def test_a_list_of_the_wrong_length_names_the_layers():
    with pytest.raises(SgmcmcError, match=r"3 stds for 2 layers: 0\.weight, 2\.weight"):
        network_run(Gaussian([1, 2, 3]))


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (VI(0.01), {}, "VI optimises"),
        (SWAG(0.01), {}, "SWAG optimises"),
        (SGD(0.01), {}, "SGD optimises"),
        (SGHMC(0.01), {"schedule": Cyclical(2)}, "noise_throughout"),
        (SGHMC(0.01), {"steps": 50}, "has 10 steps"),
    ],
)
def test_a_run_that_cannot_learn_the_scales_is_refused(kernel, options, cause):
    with pytest.raises(SgmcmcError, match=cause):
        network_run(Gaussian("auto"), kernel, chains=1, samples=None, **options)


def test_cycles_with_noise_throughout_find_the_scale():
    problem = Conjugate(size=400, outputs=100, sigma=1.0, prior_std=0.1)
    module = BayesianModule(problem.network(), Normal(problem.sigma), Gaussian("auto"))
    fit(module, problem.loader(20), SGHMC(2e-3), steps=1200, schedule=Cyclical(2, noise_throughout=True))
    assert scales()[0] == pytest.approx(0.1, rel=0.2)


def test_a_named_sampler_plans_auto_and_prints_what_it_learned(capsys):
    posterior = network_run(Gaussian("auto"), SGHMC(0.01), verbose=True)
    printed, override = capsys.readouterr().out, f"model.prior.std=[{scales()[0]},{scales()[1]}]"
    assert "std='auto'" in printed and f"The warm-up chose: {override}" in printed
    assert posterior.summary["chosen"] == override


def test_the_advice_to_take_a_smaller_step_keeps_the_learned_prior():
    advice = network_run(Gaussian("auto"), MCLMC()).summary["advice"][0]
    assert f"energy_error=0.0005 model.prior.std=[{scales()[0]},{scales()[1]}]" in advice


def test_a_lone_number_keeps_its_scale():
    class Tempered(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.log_gain = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return super().forward(x) * self.log_gain.exp()

    fit(BayesianModule(Tempered(), Categorical(), Gaussian("auto")), class_loader(), SGHMC(0.01), steps=200)
    assert scales()[0] != 1 and scales()[1] == 1


def test_large_step_runs_are_compared_when_pooled_and_stay_approximate_in_any_order():
    for seed, error in enumerate([0.01, 0.01, 0.0005]):
        network_run(Gaussian(), MCLMC(error), seed, directory=f"{seed}", val=class_loader(), samples=20)
    for names in ("01", "02", "20"):
        summary = Posterior.load(*names).summary
        assert summary["verdict"] == "approximate: MCLMC with a large step" and summary["diagnostics"]["r_hat"] > 0.9


def test_a_schedule_with_noiseless_phases_learns_no_scales():
    options = {"schedule": Cyclical(2), "burn_in": 0.5}
    network_run(None, **options)
    train(["model=mlp", "sampler.schedule=cyclical", "trainer.max_steps=100", "hydra.run.dir=mlp"])
    assert [Reader(run).manifest["target"]["prior"][:16] for run in ("run", "mlp")] == [
        "Gaussian(std=1.0",
        "Gaussian(std=0.5",
    ]
    with pytest.raises(SgmcmcError, match="learned from a chain with noise"):
        network_run(Gaussian("auto"), directory="asked", **options)
