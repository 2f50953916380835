"""Milliseconds for an SGHMC step of one chain: train.py, against posteriors, TorchUncertainty and BlackJAX.

pip install ".[benchmark]" && python scripts/benchmark.py [--device cuda] [--rounds 3] [WORKLOAD ...]

Runs alternate, each in its own process, and a ratio is the median of the rounds' ratios. train.py's step includes
logging, checkpoints, Gibbs steps and storing samples; the peers only step. "apart" is all the other seconds of the
process: start-up and compiling.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from peers.workloads import LR, MOMENTUM, WORKLOADS

HERE = Path(__file__).parent
PEERS = {"posteriors": "in_torch.py", "TorchUncertainty": "in_torch.py", "BlackJAX": "in_jax.py"}
CALLBACK = "callback"  # The module and DataLoader of TorchUncertainty's run, with a Sampler attached.
CHAINS = {"cpu": ("linear_regression", 64), "cuda": ("mnist_bnn", 16)}


def python(*arguments):
    """What the process printed, and how long it took."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - start


def train(name, device, chains=1):
    workload = WORKLOADS[name]
    settings = {"model": name, "sampler": "sghmc", "sampler.kernel.lr": LR, "sampler.kernel.momentum": MOMENTUM}
    settings |= {"sampler.chains": chains, "data.batch_size": workload.batch_size, "trainer.accelerator": device}
    with tempfile.TemporaryDirectory() as run:
        settings |= {"trainer.max_steps": workload.steps[device], "hydra.run.dir": run}
        settings |= {"+trainer.limit_val_batches": 0, "sampler.samples": 20}  # The peers score nothing either.
        _, wall = python(HERE.parent / "train.py", *(f"{key}={value}" for key, value in settings.items()))
        seconds = json.loads(Path(run, "summary.json").read_text())["seconds"]
    stepping = seconds["sampling"] - seconds.get("compiling", 0)
    return stepping / workload.steps[device], wall - stepping


def peer(contender, name, device, seconds):
    printed, wall = python(HERE / "peers" / PEERS.get(contender, "in_torch.py"), contender, name, device, seconds)
    found = json.loads(printed.splitlines()[-1])
    return found["step"], wall - found["timed"]


def one_round(name, options):
    times = {"train.py": train(name, options.device)}
    if name == CHAINS[options.device][0]:
        chains = CHAINS[options.device][1]
        times[f"train.py, {chains} chains"] = train(name, options.device, chains)
    return times | {other: peer(other, name, options.device, options.seconds) for other in options.against}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=list(CHAINS), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for which each peer is timed")
    parser.add_argument("--against", nargs="*", choices=[*PEERS, CALLBACK], default=[*PEERS, CALLBACK])
    options = parser.parse_args()
    for name in options.workloads:
        rounds = [one_round(name, options) for _ in range(options.rounds)]
        print(f"\n{name:24}{'ms a step':>10}{'s apart':>9}  time as a multiple")
        for contender in rounds[0]:
            step, apart = (median(times[contender][part] for times in rounds) for part in (0, 1))
            base = "TorchUncertainty" if contender == CALLBACK and "TorchUncertainty" in rounds[0] else "train.py"
            ratios = sorted(times[contender][0] / times[base][0] for times in rounds)
            versus = f"{median(ratios):.3g}× {base} ({ratios[0]:.3g} to {ratios[-1]:.3g})" * (contender != base)
            print(f"{contender:24}{1000 * step:10.4f}{apart:9.1f}  {versus}", flush=True)


if __name__ == "__main__":
    main()
