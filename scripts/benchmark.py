"""The time of an SGHMC run of one chain: train.py, against posteriors, TorchUncertainty and BlackJAX.

pip install ".[benchmark]" && python scripts/benchmark.py [WORKLOAD ...] [--steps N ...] [--rounds 3] [--device cuda]

A run lasts from the end of importing torch and Lightning, which all pay, to the shell's next prompt. train.py's run
includes its config, logs, checkpoints, Gibbs steps, samples and compiling, from an empty cache unless --warm is given.
The peers only step. They do so for a few seconds, and their time for a length follows from their start-up and step.
Each run has its own process. They alternate, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers.workloads import LR, MOMENTUM, WORKLOADS

ROOT = Path(__file__).parents[1]
HERE = ROOT / "scripts" / "peers"
PEERS = {"posteriors": "in_torch.py", "TorchUncertainty": "in_torch.py", "BlackJAX": "in_jax.py"}
CALLBACK = "callback"  # The module and DataLoader of TorchUncertainty's run, with a Sampler attached.


def python(*arguments):
    """What the process printed, and its seconds. `timed.py` says when the common imports have ended."""
    done = subprocess.run([sys.executable, HERE / "timed.py", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    started, _, printed = done.stdout.partition("\n")
    return printed, time.time() - float(started)


def train(overrides, warm):
    """A run's summary, and its seconds."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        os.environ.update({} if warm else {"TORCHINDUCTOR_CACHE_DIR": cache})
        _, seconds = python(ROOT / "train.py", *overrides, f"hydra.run.dir={run}")
        return json.loads(Path(run, "summary.json").read_text()), seconds


def ours(name, steps, options):
    """The seconds of the run, of one step, and of compiling."""
    settings = {"model": name, "sampler": "sghmc", "sampler.kernel.lr": LR, "sampler.kernel.momentum": MOMENTUM}
    settings |= {"sampler.chains": options.chains, "data.batch_size": WORKLOADS[name].batch_size}
    settings |= {"trainer.accelerator": options.device, "trainer.max_steps": steps}
    settings |= {"+trainer.limit_val_batches": 0, "sampler.samples": 20}  # The peers score nothing either.
    summary, seconds = train([f"{key}={value}" for key, value in settings.items()], options.warm)
    compiling = summary["seconds"]["compiling"]
    return seconds, (summary["seconds"]["sampling"] - compiling) / steps, compiling


def peer(contender, name, options):
    """The seconds of its start and exit, and of one step."""
    script = HERE / PEERS.get(contender, "in_torch.py")
    printed, seconds = python(script, contender, name, options.device, options.seconds)
    found = json.loads(printed.splitlines()[-1])
    return seconds - found["timed"] - found["untimed_steps"] * found["step"], found["step"]


def compare(name, options):
    lengths = [WORKLOADS[name].steps if steps == "default" else int(steps) for steps in options.steps]
    rounds = [
        ({n: ours(name, n, options) for n in lengths}, {other: peer(other, name, options) for other in options.against})
        for _ in range(options.rounds)
    ]
    print(f"\n{name}")
    for other in options.against:
        start, step = np.median([theirs[other] for _, theirs in rounds], 0)
        print(f"  {other}: {start:.1f} s, and {1000 * step:.3g} ms a step")
    for steps in lengths:
        seconds, step, compiling = np.median([own[steps] for own, _ in rounds], 0)
        print(f"  train.py, {steps:,} steps: {seconds:.1f} s, {compiling:.1f} to compile, {1000 * step:.3g} ms a step")
        for other in options.against:
            ratios = [(theirs[other][0] + steps * theirs[other][1]) / own[steps][0] for own, theirs in rounds]
            print(f"    {other} {np.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--steps", nargs="*", default=[1000, 4000, "default"], help="the runs' lengths")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--chains", type=int, default=1, help="train.py's; a peer always has one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for which each peer is timed")
    parser.add_argument("--warm", action="store_true", help="keep compiled code between runs, as users do")
    parser.add_argument("--against", nargs="*", choices=[*PEERS, CALLBACK], default=list(PEERS))
    options = parser.parse_args()
    for name in options.workloads:
        compare(name, options)


if __name__ == "__main__":
    main()
