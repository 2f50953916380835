"""Pictures that need only the runs' folders."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from matplotlib.figure import Figure

from sgmcmc.report.comparison import Comparison
from sgmcmc.report.runs import StoredRun, canvas

MOST_PARAMETERS = 6


def pictures(comparison: Comparison, runs: dict[str, StoredRun]) -> Iterator[tuple[str, Figure]]:
    swept = [row for row in comparison.rows if row.estimate("NLL") and row.settings["sampler.temperature"]]
    if len({row.settings["sampler.temperature"] for row in swept}) > 1:
        figure, axes = canvas(width=6)
        for method in dict.fromkeys(row.method for row in swept):
            points = sorted(
                (row.settings["sampler.temperature"], *(row.estimate("NLL") or ()))
                for row in swept
                if row.method == method
            )
            axes.errorbar(*np.array(points).T, fmt="o-", label=method)
        axes.set(xlabel="temperature", ylabel="test NLL", xscale="log")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.legend()
        yield "NLL against temperature", figure
    for name, run in runs.items():
        if run.summary["parameters"] and run.summary["samples"] > 8:
            yield f"Traces, marginals and pairs: {name}", _parameters(run)
    if runs:
        yield "Step size, with the kept draws", _step_sizes(runs)
    if any("sampler/kinetic_temperature" in run.tags for run in runs.values()):
        yield "Temperature, as a multiple of the target", _temperatures(runs)


def _parameters(run: StoredRun) -> Figure:
    draws = dict(list(run.posterior.scalars().items())[:MOST_PARAMETERS])
    pairs = list(combinations(draws, 2))[: len(draws)]
    figure, axes = canvas(3 if pairs else 2, len(draws), min(3.4, 12 / len(draws)), 2, squeeze=False)
    for column, (name, values) in enumerate(draws.items()):
        axes[0, column].plot(values[:4].T, lw=0.5)
        axes[0, column].set(title=name, xlabel="draw")
        axes[1, column].hist(values.flatten().numpy(), 40, density=True)
    for panel, (first, second) in zip(axes[-1], pairs, strict=False):
        panel.plot(draws[first].flatten()[:4000], draws[second].flatten()[:4000], ".", ms=1.5, alpha=0.4)
        panel.set(xlabel=first, ylabel=second)
    for panel in axes[2, len(pairs) :] if pairs else []:
        panel.set_axis_off()
    return figure


def _step_sizes(runs: dict[str, StoredRun]) -> Figure:
    figure, axes = canvas(width=9)
    for name, run in runs.items():
        (line,) = axes.plot(*run.curve("sampler/lr"), lw=1, label=name)
        store = run.posterior.runs[0]
        lr = store.column("draw/step_size") * run.posterior.target["num_data"]
        axes.plot(store.column("draw/step"), lr, "o", ms=3, color=line.get_color())
    axes.set(xlabel="step", ylabel="lr", ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.legend(loc="outside right upper")
    return figure


def _temperatures(runs: dict[str, StoredRun]) -> Figure:
    figure, axes = canvas(1, 2, 5, sharey=True)
    for panel, kind in zip(axes, ["kinetic", "configurational"], strict=True):
        for name, run in runs.items():
            steps, values = run.curve(f"sampler/{kind}_temperature")
            label = name if kind == "kinetic" and len(steps) else None  # An empty plot keeps the colours in step.
            panel.plot(steps, values / run.summary["temperature"], ".", ms=3, label=label)
        panel.axhline(1, color="0.3", lw=0.8)
        panel.set(title=kind, xlabel="step", ylim=(0, 3))
    figure.legend(loc="outside right upper")
    return figure
