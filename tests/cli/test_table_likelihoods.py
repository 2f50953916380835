"""A table with nothing but its target and its likelihood named."""

import csv
from pathlib import Path

import arviz_stats
import numpy as np
import pytest
import yaml
from helpers import summary

from sgmcmc import Posterior
from sgmcmc.cli.predict import predict
from sgmcmc.cli.train import train

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(10, 2, 400)
MEAN = np.exp(-1 + 0.3 * X)
JOB = ["data=csv", "data.path=t.csv", "data.target=y", "hydra.run.dir=run"]


def write(y):
    np.savetxt("t.csv", np.column_stack([X, y]), delimiter=",", header="x,y", comments="")


@pytest.mark.parametrize(
    ("likelihood", "y", "truth"),
    [
        ("poisson", RANDOM.poisson(MEAN), {"intercept": -1, "x": 0.3}),
        ("negative_binomial", RANDOM.negative_binomial(4, 4 / (4 + MEAN)), {"x": 0.3, "dispersion": 0.25}),
        ("student_t", 100 + 5 * X + 3 * RANDOM.standard_t(4, 400), {"intercept": 100, "x": 5, "sigma": 3}),
        ("heteroscedastic", 5 * X + MEAN * RANDOM.normal(size=400), {"mean: intercept": 0, "mean: x": 5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_coefficients_are_in_the_tables_units_and_intervals_cover(likelihood, y, truth):
    write(y)
    train([*JOB, f"model.likelihood={likelihood}", "trainer.max_steps=250"])
    found = summary()["parameters"]
    assert summary()["verdict"] == "no problem found"
    for name, value in truth.items():
        assert abs(found[name]["mean"] - value) < 4 * found[name]["sd"] and found[name]["q05"] < found[name]["q95"]
    predict(["run", "t.csv", "--out", "p.csv", "--samples", "32"])
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    low, high = (np.array([float(row[level]) for row in rows]) for level in ("q05", "q95"))
    assert 0.9 - 4 * 0.015 < ((low <= y) & (y <= high)).mean() < 0.99
    assert (low % 1 == 0).all() == (y.dtype.kind == "i")


def test_with_no_length_auto_takes_all_the_rows_until_2000_effective_draws_and_a_new_length_extends_it():
    write(X + RANDOM.normal(size=400))
    train(JOB)
    assert summary()["diagnostics"]["ess"] >= 2000 and summary()["verdict"] == "no problem found"
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["batch_size"] == 320
    tree = Posterior.load("run").thinned(800).to_arviz()
    assert arviz_stats.loo(tree).p == pytest.approx(3, abs=0.7)  # The effective number of parameters.
    assert tree["posterior_predictive"]["y"].shape == (16, 50, 320)
    train(["resume=run", f"trainer.max_steps={(longer := summary()['steps'] + 50)}"])
    assert summary()["steps"] == longer
    train([*JOB[:-1], "trainer.max_epochs=20", "hydra.run.dir=epochs"])
    assert summary("epochs")["steps"] == 60


def test_a_network_takes_a_likelihood_and_one_that_does_not_fit_is_refused():
    write(X - 10 + 0.3 * RANDOM.normal(size=400))
    train([*JOB, "model=mlp", "model.likelihood=heteroscedastic", "trainer.max_steps=300"])
    assert summary()["metrics"]["val/nll"] < 2.1  # That of ignoring x.
    for likelihood, message in [
        ("poisson", "impossible under Poisson"),
        ("categorical", "data.task"),
        ("t", "student_t"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train([*JOB[:-1], f"model.likelihood={likelihood}"])
