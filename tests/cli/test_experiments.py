"""Every reproduction draws its figure. Those on toy densities are checked, on a smaller budget."""

import json
from pathlib import Path

import pytest

from sgmcmc.cli.train import train


def reproduced(name, *overrides):
    train([f"experiment={name}", *overrides, "hydra.sweep.dir=sweep"])
    assert Path(f"sweep/{name}.png").stat().st_size > 5000 and list(Path("sweep/figure").glob("events.*"))
    return json.loads(Path(f"sweep/{name}.json").read_text())


def test_figure1_only_the_uncorrected_naive_sampler_is_wrong():
    for row in reproduced("figure1", "sampler.chains=400"):
        wrong = row["sampler"] == "naive-SGHMC-uncorrected"
        assert row["total variation"] > 0.07 if wrong else row["total variation"] < 0.03


def test_figure2_noise_heats_and_friction_cures():
    rows = reproduced("figure2", "variant=figure2/noisy,figure2/noisy-friction", "tuned.steps=6000")
    noisy, with_friction = (row["mean energy, last third"] for row in rows)
    assert noisy > 2 and with_friction == pytest.approx(1, abs=0.4)


def test_figure3_agrees_with_the_lyapunov_equation():
    rows = reproduced("figure3", "chains=100", "k=0,5")
    assert [row["Lyapunov"] for row in rows] == pytest.approx([0.0074, 0.450], rel=0.01)
    assert all(abs(row["error"] - row["Lyapunov"]) < 4 * row["standard error"] for row in rows)


def test_cycles_find_more_of_the_25_gaussians():
    rows = reproduced("gaussian_grid", "sampler.chains=8", "trainer.max_steps=8000", "sampler.samples=4000")
    found = {(row["sampler"], row["chains"]): row["modes found"] for row in rows}
    assert found["SGLD", 1] < 1.5 and found["cSGLD", 1] > 3


@pytest.mark.parametrize(
    ("name", "overrides", "rows"),
    [
        ("tutorial_regression", ["trainer.max_steps=200", "sampler.samples=200"], 9),
        ("tutorial_cifar", ["trainer.max_steps=16", "sampler.kernel.lr=0.001"], 4),
        (
            "figure4",
            ["trainer.max_steps=8", "sampler.samples=4", "sampler.schedule.warm_start=0", "sampler.kernel.lr=0.01"],
            4,
        ),
        ("table1", ["trainer.max_steps=8", "sampler.samples=1", "data.fold=0,1", "sampler.kernel.lr=0.01"], 4),
    ],
)
def test_the_other_figures_are_drawn(name, overrides, rows, small_data):
    assert len(reproduced(name, *overrides)) == rows
