"""Test log-likelihood of model=mlp with sampler=auto, against that network's tuned MAP, on UCI's usual splits.

python scripts/check_uci.py FOLDER [NAME ...] [--splits N] [--no-map]

FOLDER holds NAME.csv, with the target in column y, and NAME-test-rows.json: a list of row numbers for each split.
Both train on the same rows. A tenth of the others picks the MAP's weight decay, step size, stopping point and noise.
So few rows give a poor noise level, so the MAP is also scored with the one that suits its test errors best.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from sgmcmc.cli.train import train
from sgmcmc.data.table import Table

HOLDOUT, HIDDEN, STEPS = 0.1, 50, 8000
GRID = list(itertools.product([0, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3], [0.005, 0.03]))  # Weight decay, Adam's step.


def sampled(path, test_rows):
    table = [
        "data=csv",
        f"data.path={path}",
        "data.target=y",
        f"data.holdout={HOLDOUT}",
        f"data.test_rows={test_rows}",
    ]
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        train(["model=mlp", "sampler=auto", *table, f"hydra.run.dir={run}"])
        summary = json.loads(Path(run, "summary.json").read_text())
    return -summary["metrics"]["test/nll"], summary["verdict"] == "unreliable"


def tuned_map(path, test_rows):
    """All the grid's networks train side by side."""
    table = Table(path, "y", holdout=HOLDOUT, test_rows=test_rows, collinear="keep")
    table.setup()
    offset, unit = table.schema["offset"], table.schema["unit"]
    data = {
        name: (part.inputs.float(), ((part.targets - offset) / unit).float()) for name, part in table.splits.items()
    }
    (inputs, targets), decay, rate = data["train"], *torch.tensor(GRID).T[..., None, None]
    torch.manual_seed(0)
    shapes = [(inputs.shape[1], HIDDEN), (1, HIDDEN), (HIDDEN, 1), (1, 1)]
    start = [torch.randn(len(GRID), *shape) / (3 * max(shape[0], 8)) ** 0.5 for shape in shapes]
    scaled = [(tensor / rate).requires_grad_() for tensor in start]  # So that Adam's step of 1 is each one's own.
    optimizer = torch.optim.Adam(scaled, lr=1, eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def squared_errors(x, y):
        first, first_bias, second, second_bias = (tensor * rate for tensor in scaled)
        return (((x @ first + first_bias).relu() @ second + second_bias)[..., 0] - y).square().mean(1)

    errors = []
    for step, rows in enumerate(torch.randint(len(targets), (STEPS, 128)), 1):
        optimizer.zero_grad()
        (squared_errors(inputs[rows], targets[rows]).sum() / 2).backward()
        for tensor in scaled:
            tensor.grad.addcmul_(tensor.detach(), decay * rate**2)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            errors += zip(*(squared_errors(*data[name]).tolist() for name in ("val", "test")), strict=True)
    variance, test_error = min(errors)
    return [-(math.log(2 * math.pi * noise * unit**2) + test_error / noise) / 2 for noise in (variance, test_error)]


def mean_and_error(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["concrete", "energy", "yacht"])
    parser.add_argument("--splits", type=int, default=20, help="the first so many")
    parser.add_argument("--map", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for name in options.names:
        path = options.folder / f"{name}.csv"
        splits = json.loads((options.folder / f"{name}-test-rows.json").read_text())[: options.splits]
        auto, flagged = np.array([sampled(path, rows) for rows in splits]).T
        points = np.array([tuned_map(path, rows) for rows in splits]).T if options.map else []
        print(
            f"{name}: auto {mean_and_error(auto)}; {flagged.sum():.0f} of {len(splits)} runs called unreliable",
            flush=True,
        )
        for title, point in zip(["MAP", "MAP with the test set's noise"], points, strict=False):
            print(f"  {title} {mean_and_error(point)}, auto's gain {mean_and_error(auto - point)}", flush=True)


if __name__ == "__main__":
    main()
