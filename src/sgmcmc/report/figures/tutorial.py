"""The tutorial's two experiments."""

from typing import Any

import numpy as np
from scipy import stats

from sgmcmc.report.figures.drawing import Drawing, canvas
from sgmcmc.report.runs import StoredRun


def regression(runs: list[StoredRun]) -> Drawing:
    figure, axes = canvas(len(runs), 4, 3.1, 2.4, sharey="col", squeeze=False)
    train = runs[0].load(runs[0].directory)[1].splits["train"]
    exact, covariance = _exact_posterior(train.inputs.numpy(), train.targets.numpy())
    rows = []
    for panels, run in zip(axes, runs, strict=True):
        traces = {name: run.posterior.draws(name)[0].numpy() for name in exact}
        for panel, (name, trace) in zip(panels, traces.items(), strict=False):
            mean, sd = exact[name]
            panel.plot(trace, lw=0.3)
            panel.axhspan(mean - 2 * sd, mean + 2 * sd, color="C1", alpha=0.25, zorder=3, lw=0)
            panel.set(title=f"{run.label}: {name}", xlabel="step", ylim=(mean - 12 * sd, mean + 12 * sd))
            settled = trace[len(trace) // 5 :]
            found = {"mean": settled.mean(), "exact mean": mean, "sd": settled.std(), "exact sd": sd}
            rows.append({"sampler": run.label, "parameter": name, **found})
        colours = panels[3].scatter(traces["intercept"], traces["x"], c=np.arange(len(trace)), s=2)
        angles = np.linspace(0, 2 * np.pi, 100)
        ring = np.linalg.cholesky(covariance) @ np.stack([np.cos(angles), np.sin(angles)])
        panels[3].plot(exact["intercept"][0] + 2 * ring[0], exact["x"][0] + 2 * ring[1], color="C1")
        panels[3].set(xlabel="intercept", ylabel="slope", xlim=(-2, 0.3), ylim=(-0.2, 3.2))
        figure.colorbar(colours, ax=panels[3], label="step")
    figure.suptitle("Orange: the exact posterior's mean ± 2 sd", fontsize=10)
    return figure, rows


def _exact_posterior(x: np.ndarray, y: np.ndarray) -> tuple[dict[str, tuple[Any, Any]], np.ndarray]:
    """Means and sds under the flat prior, and the coefficients' covariance."""
    design = np.column_stack([np.ones(len(x)), x])
    means, (squares,), *_ = np.linalg.lstsq(design, y)
    freedom = len(x) - design.shape[1] - 1
    covariance = squares / (freedom - 2) * np.linalg.inv(design.T @ design)
    variance = stats.invgamma(freedom / 2, scale=squares / 2)
    sigma = variance.expect(np.sqrt)
    sds = np.sqrt([*covariance.diagonal(), variance.mean() - sigma**2])
    return dict(zip(["intercept", "x", "sigma"], zip([*means, sigma], sds, strict=True), strict=True)), covariance


def cifar(runs: list[StoredRun]) -> Drawing:
    tags = {
        "sampler/lr": "step size (lr)",
        "train/loss": "training loss",
        "weights/network.hidden.weight": "mean |weight|, hidden layer",
        "val/last/accuracy": "validation accuracy, current sample",
        "val/accuracy": "validation accuracy, ensemble",
        "val/nll": "validation NLL, ensemble",
    }
    figure, axes = canvas(2, 3, 3.9, 2.9, sharex=True)
    for panel, (tag, title) in zip(axes.flat, tags.items(), strict=True):
        for run in runs:
            steps, values = run.curve(tag)
            panel.plot(steps, values, "o" if len(steps) == 1 else "-", label=run.label, lw=1)
        panel.set_title(title)
    for panel in axes[-1]:
        panel.set_xlabel("step")
    axes[0, 1].legend()
    keys = ["test/last/accuracy", "test/last/nll", "test/accuracy", "test/nll"]
    rows = [
        {"run": run.label, "samples": run.summary["samples"], **{key: run.summary["metrics"][key] for key in keys}}
        for run in runs
    ]
    return figure, rows
