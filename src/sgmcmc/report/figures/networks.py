"""Chen et al.'s results on real data."""

from itertools import groupby

import numpy as np
import torch

from sgmcmc.report.figures.drawing import Drawing, canvas
from sgmcmc.report.runs import StoredRun


def figure4(runs: list[StoredRun]) -> Drawing:
    """A sampler predicts with the average of its draws so far; an optimiser with its latest iterate."""
    figure, axes = canvas(width=7, height=4.2)
    rows = []
    for run in runs:
        module, data = run.load(run.directory)
        test, optimiser = data.splits["test"], not run.summary["temperature"]
        wrong = torch.zeros(run.posterior.num_draws)
        for inputs, targets in zip(test.inputs.split(1000), test.targets.split(1000), strict=True):
            probabilities = run.posterior.outputs(module, inputs, progress=False)[0].softmax(-1)
            wrong += ((probabilities if optimiser else probabilities.cumsum(0)).argmax(2) != targets).sum(1)
        errors = (100 * wrong.double() / len(test)).tolist()
        epochs = run.posterior.steps[0].numpy() * data.batch_size / len(data.splits["train"])
        axes.plot(epochs, errors, label=run.label, lw=1.2)
        nll = run.summary["metrics"]["test/last/nll" if optimiser else "test/nll"]
        rows.append({"method": run.label, "epochs": round(epochs[-1]), "test error, %": errors[-1], "test NLL": nll})
    axes.set(xlabel="epoch", ylabel="test error, %", ylim=(1.4, 4))
    axes.legend()
    return figure, rows


def table1(runs: list[StoredRun]) -> Drawing:
    rows = []
    for label, group in groupby(sorted(runs, key=lambda run: run.label), lambda run: run.label):
        summaries = [run.summary for run in group]
        errors = [summary["metrics"]["test/rmse"] for summary in summaries]
        se = np.std(errors, ddof=1) / len(errors) ** 0.5 if len(errors) > 1 else np.nan
        row = {"method": label, "steps": summaries[0]["steps"], "folds": len(errors)}
        rows.append(row | {"test RMSE": np.mean(errors), "standard error": se})
    figure, axes = canvas(width=7, height=1.6)
    cells = [[f"{value:.4f}" if isinstance(value, float) else value for value in row.values()] for row in rows]
    grid = axes.table(cells, colLabels=list(rows[0]), loc="center", cellLoc="center", bbox=(0, 0, 1, 1))
    grid.auto_set_font_size(False)
    axes.set_axis_off()
    return figure, rows
