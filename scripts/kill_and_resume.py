"""Kill a real train.py at random moments, resume it each time, and compare it with an unbroken run.

python scripts/kill_and_resume.py [--kills 30]
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from shared import TRAIN, run_train

from sgmcmc import Posterior

JOB = [
    "sampler=csghmc",
    "model.prior=gaussian_gamma",
    "data.batch_size=8",
    "sampler.samples=400",
    "trainer.accelerator=cpu",
]


def steps_saved(run: Path) -> int:
    path = run / "summary.json"
    return json.loads(path.read_text())["steps"] if path.exists() else -1


def kill_once(command: list[str], run: Path, number: int, step: int, delay: float) -> None:
    """The signal comes `delay` seconds after this process has written, and the run has passed `step`."""
    summary = run / "summary.json"
    stamp = summary.exists() and summary.stat().st_mtime_ns
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and (steps_saved(run) < step or stamp == summary.stat().st_mtime_ns):
            time.sleep(0.01)
        time.sleep(delay)
        process.send_signal(number)
        message = process.communicate()[1]
    if process.returncode != (-number if number == signal.SIGKILL else 128 + number):
        sys.exit(f"The run ended with {process.returncode} before or despite the signal: make it longer.\n{message}")
    if number == signal.SIGTERM and f"resume={run}" not in message:
        sys.exit(f"SIGTERM printed no resume command:\n{message}")
    with warnings.catch_warnings(action="ignore"):
        draws = Posterior.load(run).num_draws
    print(
        f"{signal.Signals(number).name}: checkpoint at step {steps_saved(run)}, {draws} draws whole",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments = random.Random(options.seed)
    steps = 500 * options.kills + 2000
    job = [*JOB, f"trainer.max_steps={steps}", "sampler.checkpoint_seconds=0.1"]
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
        run_train(unbroken, *job)
        resume = [*TRAIN, f"resume={broken}"]
        for kill, step in enumerate(sorted(moments.sample(range(steps - 1500), options.kills))):
            command = resume if kill else [*TRAIN, *job, f"hydra.run.dir={broken}"]
            kill_once(command, broken, [signal.SIGKILL, signal.SIGTERM][kill % 2], step, moments.uniform(0, 0.1))
        subprocess.run(resume, check=True, stdout=subprocess.DEVNULL)
        first, second = Posterior.load(unbroken), Posterior.load(broken)
        names = first.names + first.quantities
        if not all(torch.equal(first.draws(name), second.draws(name)) for name in names):
            sys.exit("The samples differ.")
        print(
            f"After {options.kills} kills, all {first.num_chains} × {first.num_draws} samples are equal, bit for bit."
        )


if __name__ == "__main__":
    main()
