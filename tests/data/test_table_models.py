"""The bundled models on a user's table, against exact answers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import summary
from scipy import special

from sgmcmc.cli.train import train


def sampled(columns, *overrides):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    Path("table.csv").write_text("\n".join(lines))
    train(["data=csv", "data.path=table.csv", "data.target=y", "data.batch_size=32", *overrides, "hydra.run.dir=run"])
    return summary()


def test_coefficients_come_by_name_in_the_tables_own_units():
    random = np.random.default_rng(1)
    stamp, tiny, rare = 1.7e9 + 1e4 * random.normal(size=600), 1e-6 * random.normal(size=600), np.arange(600) < 6
    close = stamp + 30 * random.normal(size=600)
    y = 5e6 + 0.01 * stamp + 3e7 * tiny + 9 * rare + 2 * random.normal(size=600)
    columns = {"stamp": stamp, "close": close, "sigma": tiny, "kind": np.where(rare, "rare", "common"), "y": y}
    result = sampled(columns, "data.holdout=0")
    design = np.column_stack([stamp, close, tiny, rare])
    inverse = np.linalg.pinv((design - design.mean(0)) / design.std(0)) / design.std(0)[:, None]
    means = inverse @ (y - y.mean())
    residuals = y - y.mean() - (design - design.mean(0)) @ means
    sds = np.linalg.norm(inverse, axis=1) * np.linalg.norm(residuals) / (600 - 5 - 3) ** 0.5
    for name, mean, sd in zip(["stamp", "close", "sigma (column)", "kind=rare"], means, sds, strict=True):
        found = result["parameters"][name]
        assert abs(found["mean"] - mean) < 0.15 * sd and found["sd"] == pytest.approx(sd, rel=0.1)
    assert result["parameters"]["sigma"]["mean"] == pytest.approx(residuals.std(), rel=0.02) and not result["warnings"]


def test_logistic_regression_matches_quadrature():
    random = np.random.default_rng(2)
    x = random.normal(size=80)
    x, y = (x - x.mean()) / x.std(), random.random(80) < special.expit(1.5 * x - 0.5)
    result = sampled(
        {"x": x, "y": np.where(y, "yes", "no")}, "model=logistic_regression", "data.holdout=0", "trainer.max_steps=2000"
    )
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-5, 5, 201)]), -1).reshape(-1, 2)
    logits = grid[:, :1] + grid[:, 1:] * x
    weights = special.softmax(special.log_expit(np.where(y, logits, -logits)).sum(1) - (grid**2).sum(1) / (2 * 2.5**2))
    means = weights @ grid
    for name, mean, sd in zip(["intercept", "x"], means, (weights @ (grid - means) ** 2) ** 0.5, strict=True):
        found = result["parameters"][name]
        assert abs(found["mean"] - mean) < 0.15 * sd and found["sd"] == pytest.approx(sd, rel=0.1)


def test_an_mlp_regresses_and_classifies():
    random = np.random.default_rng(3)
    x = random.uniform(-2, 2, 300)
    assert (
        sampled({"x": x, "y": 100 * np.abs(x) + 5 * random.normal(size=300)}, "model=mlp", "trainer.max_steps=2000")[
            "metrics"
        ]["test/rmse"]
        < 8
    )
    Path("run").rename("regression")
    classes = {"x": x, "y": np.array(["a", "b", "c"])[(np.abs(x) * 1.5).astype(int)]}
    assert sampled(classes, "model=mlp", "trainer.max_steps=1500")["metrics"]["test/accuracy"] > 0.85


def test_a_rare_category_of_one_class_keeps_a_prior_on_the_log_odds_and_passes():
    random = np.random.default_rng(0)
    rare, y = np.arange(1000) < 3, (np.arange(1000) >= 3) & (random.random(1000) < 0.5)
    columns = {"kind": np.where(rare, "rare", "common"), "y": y.astype(int)}
    result = sampled(columns, "model=logistic_regression", "data.holdout=0", "data.batch_size=1000")
    grid = np.linspace(-20, 10, 3001)
    weights = special.softmax(-(grid**2) / (2 * 2.5**2) + 3 * special.log_expit(-grid - special.logit(y[3:].mean())))
    found = result["parameters"]["kind=rare"]
    assert abs(found["mean"] - weights @ grid) < 4 * found["sd"] / found["ess"] ** 0.5 + 0.02
    assert result["verdict"] == "no problem found"
