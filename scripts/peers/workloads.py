"""What every contender of the benchmark is given, and how it reports its time."""

import json
import os
import time
from dataclasses import dataclass

LR, MOMENTUM, PRIOR_PRECISION = 0.005, 0.9, 1.0
WARM_STEPS = 20


@dataclass
class Workload:
    """`steps` is the length of train.py's run, on a CPU and on a GPU."""

    batch_size: int
    steps: dict[str, int]


WORKLOADS = {
    "linear_regression": Workload(30, {"cpu": 250_000, "cuda": 40_000}),
    "mnist_bnn": Workload(500, {"cpu": 15_000, "cuda": 20_000}),
    "cifar_cnn": Workload(32, {"cpu": 8000, "cuda": 15_000}),
    "pmf": Workload(4000, {"cpu": 20_000, "cuda": 20_000}),
}


def load(name):
    """The bundled model, and its training inputs and targets."""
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
    model, train = build(data.schema), data.splits["train"]
    model.prior = None
    return model, train.inputs, train.targets


def seconds_per_step(advance, seconds):
    """`advance()` takes some steps, waits for them and returns their number. Its first call is start-up."""
    advance()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        steps += advance()
    return (time.perf_counter() - start) / steps, time.perf_counter() - start


def report(step, timed):
    """The seconds of one step, and of all that were timed."""
    print(json.dumps({"step": step, "timed": timed}))
