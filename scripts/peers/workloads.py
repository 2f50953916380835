"""What every contender of the benchmark is given, and how it reports its time."""

import json
import os
import time
from dataclasses import dataclass

import numpy as np

LR, MOMENTUM, PRIOR_PRECISION = 0.005, 0.9, 1.0
WARM_STEPS = 20


@dataclass
class Workload:
    """`steps` is the model's default length."""

    batch_size: int
    steps: int


WORKLOADS = {
    "linear_regression": Workload(30, 5000),
    "mnist_bnn": Workload(500, 10_000),
    "cifar_cnn": Workload(64, 25_000),
    "pmf": Workload(4000, 49_750),
}


def load(name, split="train"):
    """The bundled model, and a split's inputs and targets."""
    from sgmcmc import Flat, GaussianGamma
    from sgmcmc.data import generated, images, movielens
    from sgmcmc.zoo import pmf, tabular
    from sgmcmc.zoo.images import cifar_cnn, mnist_bnn

    folder = os.environ.get("SGMCMC_DATA", "data")
    read, build = {
        "linear_regression": (generated.Line, lambda schema: tabular.linear_model(schema, Flat())),
        "mnist_bnn": (lambda: images.MNIST(folder), lambda schema: mnist_bnn(None)),
        "cifar_cnn": (lambda: images.CIFAR10(folder), lambda schema: cifar_cnn(None)),
        "pmf": (lambda: movielens.MovieLens(folder), lambda schema: pmf.pmf(schema, None, GaussianGamma(precision=16))),
    }[name]
    data = read()
    data.setup()
    model, train = build(data.schema), data.splits[split]
    model.prior = None
    return model, train.inputs, train.targets


def seconds_per_step(advance, seconds):
    """`advance()` takes some steps, waits for them and returns their number. Its first call is start-up."""
    advance()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        steps += advance()
    return (time.perf_counter() - start) / steps, time.perf_counter() - start


def report(step, timed, untimed_steps=WARM_STEPS):
    """The seconds of one step, and of all that were timed."""
    print(json.dumps({"step": step, "timed": timed, "untimed_steps": untimed_steps}))


@dataclass
class Quality:
    """A test NLL to reach. `every` is the steps between a peer's samples, and `stds` are the model's default prior."""

    nll: float
    batch_size: int
    momentum: float
    every: int
    stds: dict[str, float]

    def precision(self, name):
        return self.stds[name.split(".")[-2]] ** -2


QUALITIES = {
    "mnist_bnn": Quality(0.075, 500, 0.99, 50, {"hidden": 0.45, "head": 3.5}),
    "cifar_cnn": Quality(0.75, 64, 0.9, 300, {"conv1": 0.21, "conv2": 0.12, "hidden": 0.19, "head": 0.11}),
}


class Race:
    """Scores a peer's samples off the clock, and gives it whichever of several burn-ins suits the test set best."""

    def __init__(self, goal, most_steps):
        self.goal, self.most_steps, self.chances = goal, most_steps, []
        self.start, self.best = time.perf_counter(), np.inf

    def is_over(self, step, test_nlls):
        seconds = time.perf_counter() - self.start
        self.chances.append(np.exp(-np.asarray(test_nlls(), float)))
        kept = (self.chances[int(share * len(self.chances)) :] for share in (0.1, 0.2, 0.3, 0.5))
        nll = min(-np.log(np.mean(chances, 0) + 1e-30).mean() for chances in kept)
        self.best, self.start = np.fmin(self.best, nll), time.perf_counter() - seconds
        if over := not nll > self.goal or step >= self.most_steps:
            print(json.dumps({"nll": self.best, "steps": step, "seconds": seconds}))
        return over
