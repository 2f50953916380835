"""Seconds to a test NLL: train.py's default, against SGHMC by posteriors, TorchUncertainty and BlackJAX, and bde.

python scripts/benchmark_quality.py mnist_bnn|cifar_cnn [--steps N ...] [--screen N] [--most N]
python scripts/benchmark_quality.py airfoil --uci FOLDER --bde PYTHON [--steps N ...]

Imports, reading the data and scoring are off the clock, and compiling and warm-up are on it. Each run has a process of
its own. train.py tries each length until one reaches the goal. A peer has the same prior, and for free the best of five
step sizes after --screen steps, the best burn-in and the first sample at which it reaches the goal.
"""

import argparse
import json
import math
import subprocess
from itertools import zip_longest
from pathlib import Path
from statistics import pstdev

from benchmark import HERE, PEERS, python, train
from peers.workloads import QUALITIES

STEP_SIZES = {
    ("mnist_bnn", "SGHMC"): [0.01, 0.03, 0.1, 0.3, 1],
    ("cifar_cnn", "SGHMC"): [0.001, 0.002, 0.005, 0.01, 0.02],
    ("mnist_bnn", "TorchUncertainty"): [0.003, 0.01, 0.02, 0.05, 0.1],
    ("cifar_cnn", "TorchUncertainty"): [0.002, 0.003, 0.005, 0.01, 0.02],
}
LENGTHS = {
    "mnist_bnn": [2000, 3000, 4000, 6000],
    "cifar_cnn": [7500, 10_000],
    "airfoil": [10_000, 20_000, 40_000],
}
BDE_RUNS = [(8, 25_000), (10, 60_000)]  # Chains and steps. The last is the published setting.


def ours(overrides, steps, warm):
    summary, _ = train([*overrides, f"trainer.max_steps={steps}"], warm)
    return {"nll": summary["metrics"]["test/nll"], "steps": steps, "seconds": summary["seconds"]["sampling"]}


def peer(name, model, lr, steps):
    return json.loads(python(HERE / PEERS[name], name, model, "race", lr, steps)[0].splitlines()[-1])


def show(name, found):
    print(f"{name:32}{found['steps']:>8,} steps{found['seconds']:8.1f} s   test NLL {found['nll']:.4f}", flush=True)
    return found["nll"]


def images(options):
    model, sizes = options.task, dict(options.lr)
    for name in (name for name in options.against if name not in sizes):
        tried = STEP_SIZES.get((model, name)) or STEP_SIZES[model, "SGHMC"]
        sizes[name] = min(tried, key=lambda lr: show(f"  {name}, lr {lr}", peer(name, model, lr, options.screen)))
    for steps in options.steps or LENGTHS[model]:
        found = ours([f"model={model}", f"+trainer.val_check_interval={steps}"], steps, options.warm)
        if show("train.py", found) <= QUALITIES[model].nll:
            break
    for name in options.against:
        show(f"{name}, lr {sizes[name]}", peer(name, model, sizes[name], options.most))


def airfoil(options):
    """The NLL is of the standardised target."""
    path, rows = options.uci / "airfoil.csv", json.loads((options.uci / "airfoil-test-rows.json").read_text())[0]
    targets = [
        float(line.rpartition(",")[2]) for row, line in enumerate(path.read_text().splitlines()[1:]) if row not in rows
    ]
    data = ["data=csv", f"data.path={path}", "data.target=y", "data.holdout=0", f"data.test_rows={rows}"]
    model = ["model=mlp", "model.hidden=[16,16,16,16]", "model.likelihood=heteroscedastic"]
    for steps, bde_run in zip_longest(options.steps or LENGTHS["airfoil"], BDE_RUNS * bool(options.bde)):
        if steps:
            found = ours(data + model, steps, options.warm)
            show("train.py", found | {"nll": found["nll"] - math.log(pstdev(targets))})
        if bde_run:
            command = [options.bde, HERE / "in_bde.py", options.uci, *map(str, bde_run)]
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            show(f"bde, {bde_run[0]} chains", json.loads(printed.splitlines()[-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=list(LENGTHS))
    parser.add_argument("--steps", nargs="*", type=int, help="train.py's lengths")
    parser.add_argument("--screen", type=int, default=3000, help="a peer's steps at each step size")
    parser.add_argument("--most", type=int, default=30_000, help="the steps after which a peer has failed")
    parser.add_argument("--against", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--lr", nargs=2, action="append", default=[], metavar=("PEER", "LR"), help="if it is known")
    parser.add_argument("--warm", action="store_true", help="let train.py keep compiled code between runs")
    parser.add_argument("--uci", type=Path, help="the folder of airfoil.csv and airfoil-test-rows.json")
    parser.add_argument("--bde", help="the Python of an environment with sklearn-contrib-bde")
    options = parser.parse_args()
    (airfoil if options.task == "airfoil" else images)(options)


if __name__ == "__main__":
    main()
