"""How often the verdict flags wrong runs and right ones, on regressions whose posterior has a closed form.

python scripts/check_verdicts.py [--seeds 2]
"""

import argparse
import itertools
import logging
import tempfile
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
from scipy import special
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, SGLD, DivergenceError, Flat, Sampler
from sgmcmc.zoo.tabular import linear_model

PROBLEMS = [(60, 2, 0.0), (400, 6, 0.7)]  # Rows, columns, and the columns' correlation.
KERNELS = [SGLD(lr) for lr in (3e-4, 3e-3, 0.02, 0.1)] + [SGHMC(lr) for lr in (3e-5, 5e-4, 4e-3, 0.03)]
BATCH_SIZES = [4, 16, 60]


def problem(rows, columns, correlation, seed):
    """The data, and the exact sds of the intercept, the slopes and sigma."""
    random = np.random.default_rng(seed)
    x = random.multivariate_normal(np.zeros(columns), correlation + (1 - correlation) * np.eye(columns), rows)
    y = x @ random.normal(0, 0.5, columns) + random.normal(0, 0.7, rows)
    design, freedom = np.column_stack([np.ones(rows), x]), rows - columns - 2
    variance = np.linalg.lstsq(design, y)[1][0] / (freedom - 2)
    sigma = (variance * (freedom - 2) / 2) ** 0.5 / special.poch(freedom / 2 - 0.5, 0.5)
    sds = np.sqrt([*variance * np.linalg.inv(design.T @ design).diagonal(), variance - sigma**2])
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), sds


def error_and_alarm(data, sds, kernel, batch_size, seed):
    columns = data.tensors[0].shape[1]
    schema = {"features": list("abcdef")[:columns], "means": [0] * columns, "scales": [1] * columns}
    with tempfile.TemporaryDirectory() as run:
        sampler = Sampler(kernel, chains=16, samples=100, directory=run, seed=seed, verbose=False)
        quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
        trainer = pl.Trainer(max_steps=1500, callbacks=[sampler], logger=False, **quiet)
        trainer.fit(linear_model(schema | {"offset": 0, "unit": 1}, Flat()), DataLoader(data, batch_size))
    ratios = np.array([found["sd"] for found in sampler.summary["parameters"].values()]) / sds
    return ratios, bool(sampler.summary["warnings"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    wrong, right, between, stopped = [], [], [], 0
    for seed, shape, kernel, batch_size in itertools.product(
        range(parser.parse_args().seeds), PROBLEMS, KERNELS, BATCH_SIZES
    ):
        try:
            ratios, alarm = error_and_alarm(*problem(*shape, seed), kernel, batch_size, seed)
        except DivergenceError:
            stopped += 1
            continue
        is_wrong, is_right = np.abs(np.log(ratios)).max() > np.log(1.5), np.abs(ratios - 1).max() < 0.1
        (wrong if is_wrong else right if is_right else between).append(alarm)
    for name, alarms in [("an sd off by over 1.5×", wrong), ("every sd within 10 %", right), ("neither", between)]:
        print(f"{name}: {sum(alarms)} of {len(alarms)} runs flagged")
    print(f"stopped as diverged: {stopped}")


if __name__ == "__main__":
    main()
