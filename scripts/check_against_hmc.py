"""A network's predictions from sampler=auto, against those of two long runs of full-batch HMC.

python scripts/check_against_hmc.py [--trajectories 400]

The problem is 1,000 MNIST digits at 14 × 14 pixels and one hidden layer of 32 units, with a fixed prior.
"""

import argparse
import os
import tempfile
import warnings

import torch
from torch import nn
from torch.nn import functional

import sgmcmc
from sgmcmc.data.images import MNIST

ROWS, TEST_ROWS = 1000, 2000


def probabilities(train, test, seed, **options):
    """[draw, datum, class]"""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(196, 32), nn.Tanh(), nn.Linear(32, 10))
    model = sgmcmc.BayesianModule(network, sgmcmc.Categorical(), sgmcmc.Gaussian([0.3, 1.0]))
    with tempfile.TemporaryDirectory() as run:
        posterior = sgmcmc.sample(
            model, *train, seed=seed, directory=run, chains=1, samples=300, verbose=False, **options
        )
        return posterior.outputs(model, test[0]).flatten(0, -3).softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trajectories", type=int, default=400, help="of 100 leapfrog steps each")
    warnings.simplefilter("ignore", sgmcmc.VerdictWarning)  # One chain cannot pass.
    data = MNIST(os.environ.get("SGMCMC_DATA", "data"))
    data.setup()
    train, test = (
        (functional.avg_pool2d(part.inputs[:rows] / 255, 2).flatten(1), part.targets[:rows])
        for part, rows in [(data.splits["train"], ROWS), (data.splits["test"], TEST_ROWS)]
    )
    hmc = {"kernel": sgmcmc.HMC(leapfrog_steps=100), "steps": parser.parse_args().trajectories}
    runs = {
        "HMC, another seed": hmc,
        "auto, batches of 50": {"batch_size": 50, "steps": 10_000},
        "auto, all the rows": {"batch_size": ROWS, "steps": 10_000},
        "auto at T = 0.5, as a control": {"batch_size": 50, "steps": 10_000, "temperature": 0.5},
    }
    reference = probabilities(train, test, 0, **hmc)
    print(f"{'against HMC':32}agreement  total variation  variance ratio  test NLL")
    for seed, (name, options) in enumerate([("itself", None), *runs.items()]):
        draws = probabilities(train, test, seed, **options) if options else reference
        mean, expected = draws.mean(0), reference.mean(0)
        agreement = (mean.argmax(1) == expected.argmax(1)).float().mean()
        variation, ratio = (mean - expected).abs().sum(1).mean() / 2, draws.var(0).sum() / reference.var(0).sum()
        nll = functional.nll_loss(mean.log(), test[1])
        print(f"{name:32}{agreement:9.1%}{variation:17.4f}{ratio:16.3f}{nll:10.4f}", flush=True)


if __name__ == "__main__":
    main()
