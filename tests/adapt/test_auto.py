"""A Sampler with no settings, and the verdict on runs that are right and wrong."""

import pytest
import torch
from helpers import Conjugate, Regression, assert_same_draws, errors_from, fit, summary

from sgmcmc import SGHMC, SGLD, Auto, Constant, Density, Posterior
from sgmcmc.adapt import online
from sgmcmc.cli.train import train
from sgmcmc.zoo.densities import DoubleWell, GaussianGrid


@pytest.mark.parametrize("sigma", [0.02, 5.0])
def test_a_strangers_module_gets_its_posterior_from_its_gradients_alone(sigma, monkeypatch):
    monkeypatch.setattr("sgmcmc.sampling.rereading.CHECK_WORK", 0)  # As for data too large to read again.
    problem = Conjugate(sigma=sigma, prior_std=sigma * 4)
    posterior = fit(Regression(problem), problem.loader(), None, steps=1500, prior=problem.prior)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.3) and summary()["gradients"] == 1500


def test_a_large_regression_on_reshuffled_batches_gets_a_constant_step_that_keeps_its_law():
    problem = Conjugate(size=400, outputs=300)
    posterior = fit(problem.bayesian(), problem.loader(20), None, steps=2000, chains=1)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.15)
    assert len(posterior.runs[0].column("draw/step_size").unique()) == 1


def test_a_small_model_gets_chains_a_dense_mass_and_control_variates():
    problem = Conjugate(size=1000, outputs=10)
    posterior = fit(problem.bayesian(), problem.loader(8), None, steps=1000)
    assert problem.matches(posterior), problem.found
    assert "mass=dense sampler.control_variates=true sampler.chains=16" in summary()["chosen"]
    assert summary()["gradients"] > 2 * 16 * 1000 and summary()["verdict"] == "no problem found"


def test_a_density_that_is_not_gaussian_is_sampled_all_the_same():
    draws = fit(Density(DoubleWell(), [0.0], spread=1.5), None, None, steps=1000, chains=2000, samples=1).draws("theta")
    assert errors_from(draws.square(), 0.8327455) < 4 and errors_from(draws, 0) < 4


def test_separate_modes_are_not_hidden():
    fit(Density(GaussianGrid(), [0.0, 0.0], spread=5), None, None, steps=500)
    assert "chains disagree" in summary()["warnings"][0]


def test_what_the_user_gives_is_kept():
    problem = Conjugate(outputs=2)
    options = {"chains": 3, "mass": "tensor", "control_variates": False, "schedule": Constant(), "burn_in": 0.5}
    posterior = fit(problem.bayesian(), problem.loader(), Auto(0.002, 0.7), steps=200, samples=5, **options)
    given = "lr=0.002 sampler.kernel.momentum=0.7 sampler.mass=tensor sampler.control_variates=false sampler.chains=3"
    assert given in summary()["chosen"] and posterior.steps[0].tolist() == [120, 140, 160, 180, 200]
    assert posterior.runs[0].column("draw/step_size").tolist() == pytest.approx([0.002 / 100] * 5)


def test_the_printed_overrides_repeat_the_run(capsys):
    train(["trainer.max_steps=100", "data.batch_size=10", "hydra.run.dir=first"])
    overrides = capsys.readouterr().out.partition("The warm-up chose: ")[2].splitlines()[0].split()
    train([*overrides, "trainer.max_steps=100", "data.batch_size=10", "hydra.run.dir=second"])
    assert_same_draws(Posterior.load("first"), Posterior.load("second"), atol=0.02)


def test_the_warm_up_backs_off_from_divergence(monkeypatch):
    monkeypatch.setattr("sgmcmc.sampling.rereading.CHECK_WORK", 0)
    settings = online.OnlineTuner.settings

    def reckless(tuner, setup, geometry):
        geometry.largest_step, geometry.noise = 3000 * geometry.largest_step, 0.0
        return settings(tuner, setup, geometry)

    monkeypatch.setattr(online.OnlineTuner, "settings", reckless)
    problem = Conjugate(outputs=2)
    posterior = fit(Regression(problem), problem.loader(100), None, steps=600, prior=problem.prior)
    assert posterior.finished and posterior.draws("linear.weight").abs().max() < 1
    assert torch.load("run/resume.ckpt")["callbacks"]["Sampler"]["adapters"]["OnlineTuner"]["retries"] > 0


@pytest.mark.parametrize(
    ("kernel", "batch_size", "alarm"),
    [(SGHMC(0.003), 50, None), (SGLD(0.2), 2, "too hot"), (SGLD(1e-5), 50, "run longer")],
)
def test_the_verdict_tells_a_wrong_run_from_a_right_one(kernel, batch_size, alarm):
    problem = Conjugate(outputs=2)
    posterior = fit(problem.bayesian(), problem.loader(batch_size), kernel, steps=1000, chains=8)
    result = summary()
    assert result["verdict"] == ("unreliable" if alarm else "no problem found")
    assert not alarm or alarm in " ".join(result["warnings"]).lower()
    true_sd = problem.precision.inverse()[0, 0].sqrt()
    found = result["parameters"]["weight[0,0]"]["dispersion"]
    assert found == pytest.approx((posterior.draws("weight")[..., 0, 0].std() / true_sd).item(), rel=0.01)


def test_a_strangers_hot_chain_is_told_so():
    problem = Conjugate()
    fit(Regression(problem), problem.loader(4), SGHMC(0.003), steps=300, prior=problem.prior)
    assert "× the target's, above 1.5: lower lr or raise the batch size" in (warned := " ".join(summary()["warnings"]))
    assert "raise lr" not in warned


@pytest.mark.parametrize(("lr", "cold"), [(0.001, True), (0.1, False)])
def test_a_large_model_that_has_not_spread_out_is_told_so(lr, cold):
    problem = Conjugate(outputs=10_000, sigma=5.0)
    fit(problem.bayesian(), problem.loader(100), SGLD(lr), steps=100, burn_in=0.4)
    assert ("The configurational temperature is 0." in " ".join(summary()["advice"])) == cold


def test_arviz_agrees_with_the_summary():
    import arviz_stats

    problem = Conjugate(outputs=2)
    tree = fit(problem.bayesian(), problem.loader(), SGHMC(0.003), steps=300, chains=4).to_arviz()
    found = summary()["parameters"]["weight[1,0]"]
    assert arviz_stats.rhat(tree)["network.weight"][1, 0].item() == pytest.approx(found["r_hat"])
    assert arviz_stats.ess(tree)["network.weight"][1, 0].item() == pytest.approx(found["ess"])
