"""The time to a test RMSE of 0.845 on MovieLens 1M: sampler=auto, against Chen et al.'s settings.

python scripts/benchmark_movielens.py

Each time runs from the first step to the first draw whose running average is that good. It includes warm-up,
burn-in and compiling, and leaves out start-up and scoring.
"""

import sys
import tempfile
from pathlib import Path

import torch
from shared import run_train

from sgmcmc import Posterior
from sgmcmc.cli import config
from sgmcmc.cli.building import rebuild

GOAL = 0.845
RUNS = {
    "auto": ["data.batch_size=40000", "trainer.max_steps=8000"],
    # The paper's step, momentum, batch, Gibbs steps and burn-in; its run goes on to 2,000,000 steps.
    "paper": [
        "sampler=sghmc",
        "model.prior.every=2000",
        "model.noise.every=2000",
        "trainer.max_steps=200000",
        "sampler.burn_in=0.5",
        "sampler.samples=200",
    ],
}


def running_errors(run):
    module, data = rebuild(config.load(run, trust=False))
    test, posterior, likelihood = data.splits["test"], Posterior.load(run), module.likelihood
    outputs = posterior.outputs(module, test.inputs)[0]
    averages = outputs.cumsum(0) / torch.arange(1, len(outputs) + 1)[:, None]
    return posterior.steps[0], (likelihood.offset + likelihood.unit * averages - test.targets).square().mean(1).sqrt()


def main():
    times = {}
    for name, overrides in RUNS.items():
        with tempfile.TemporaryDirectory() as run:
            summary, _ = run_train(run, "model=pmf", *overrides)
            steps, errors = running_errors(Path(run))
        seconds, reached = summary["seconds"], steps[errors <= GOAL]
        print(f"{name}: {errors[-1]:.4f} after {steps[-1]:,} steps, {seconds['sampling']:.0f} s of them and ", end="")
        print(f"{seconds['total']:.0f} s with scoring", flush=True)
        if not len(reached):
            sys.exit(f"{name} did not reach {GOAL}.")
        # The steps after that draw, at the mean pace. Auto's warm-up is slower, so it is given its whole run.
        later = 0 if name == "auto" else 1 - reached[0].item() / summary["steps"]
        times[name] = seconds["sampling"] - later * (seconds["sampling"] - seconds["compiling"])
        print(f"{name}: {GOAL} at step {reached[0]:,}, within {times[name]:.0f} s", flush=True)
    print(f"auto takes 1/{times['paper'] / times['auto']:.1f} of the time")


if __name__ == "__main__":
    main()
