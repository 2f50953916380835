"""How often the verdict passes wrong runs and flags right ones, on a zoo of models whose posterior is known.

python scripts/check_verdicts.py MODELS.json [--half fixing|held-out] [--log runs.jsonl]

MODELS.json has posteriordb's data and reference means and sds for eight_schools, arK, epilepsy and radon. Each model is
run with every kernel, under every schedule, with steps from far too small to far too large, on resident data and, as
three pooled runs, in Lightning's loop.
"""

import argparse
import json
import random
import tempfile
import time
import warnings
from pathlib import Path

import torch
from references.agreement import Moments
from references.fixtures import StepByStep
from references.models import problems
from shared import quiet_trainer
from torch.utils.data import DataLoader, TensorDataset

import sgmcmc
from sgmcmc import BAOAB, HMC, SGHMC, SGLD, SGNHT, Constant, Cyclical, Metropolis, NaiveSGHMC, Polynomial, Posterior
from sgmcmc.compat import quiet_lightning

SCHEDULES = [Constant(), Constant(), Polynomial(), Cyclical(4), Cyclical(40), Cyclical(10, noise_throughout=True)]


def settings(problem, name):
    """Steps are multiples of the smallest posterior variance, and a tenth of it is about right."""
    choose, rows = random.Random(name).choice, 1 if problem.y is None else len(problem.y)
    unit = rows * min(float(min(problem.sds)) ** 2, 1.0)
    batches = [None] if rows == 1 else [rows, rows // 4, max(2, rows // 16)]
    for batch_size in dict.fromkeys(batches):
        yield {"batch_size": batch_size, "steps": 1500}
    yield {"steps": 60}
    for kernel in (HMC(leapfrog_steps=4), HMC(leapfrog_steps=4, correction=False), NaiveSGHMC(leapfrog_steps=3)):
        yield {
            "kernel": kernel,
            "steps": 300,
            "batch_size": batches[len(batches) // 2],
            "mass": choose([None, "dense"]),
        }
    yield {"kernel": Metropolis(), "steps": 1500}
    yield {"kernel": Metropolis(0.02 * (unit / rows) ** 0.5), "steps": 500}
    for kernel in (SGLD, SGHMC, BAOAB, SGNHT):
        for factor in (0.002, 0.05, 0.2, 0.8, 3):
            lr = factor * unit * (1 if kernel is SGLD else 0.3)
            yield {"kernel": kernel(lr), "steps": 1500, "schedule": choose(SCHEDULES), "batch_size": choose(batches)}
    for kernel in [None, SGLD(0.3 * unit), SGHMC(0.1 * unit, 0.7), SGHMC(0.3 * unit)] if rows > 1 else []:
        yield {
            "kernel": kernel,
            "steps": 1200,
            "schedule": choose(SCHEDULES),
            "batch_size": choose(batches),
            "loop": True,
        }


def run(problem, folder, seed, loop=False, **options):
    torch.manual_seed(seed)
    if not loop:
        return sgmcmc.sample(
            problem.make(), problem.x, problem.y, directory=folder, verbose=False, chains=16, **options
        )
    steps = options.pop("steps")
    loader = DataLoader(TensorDataset(problem.x, problem.y), options.pop("batch_size"), shuffle=True)
    for chain in range(3):
        model, sampler = problem.make(), sgmcmc.Sampler(directory=f"{folder}/{chain}", verbose=False, **options)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.rand_like(parameter)
        quiet_trainer(steps, sampler, StepByStep()).fit(model, loader)
    return Posterior.load(folder)


def outcome(problem, seed, options):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            posterior = run(problem, folder, seed, **options)
        except sgmcmc.DivergenceError:
            return {"verdict": "diverged"}
        agreement = Moments.of_draws(problem.read(posterior)).against((problem.means, problem.sds))
        summary = posterior.summary
    return {
        "verdict": summary["verdict"],
        "mean": agreement.mean_error,
        "sd": agreement.sd_ratio,
        "ess": summary["diagnostics"].get("ess") or 0,
        "seconds": time.process_time() - started,
        "why": (summary["warnings"] + summary["advice"])[:1],
    }


def tally(title, results):
    ended = [r for r in results if r["verdict"] != "diverged"]
    wrong = [r["verdict"] for r in ended if r["mean"] > 0.5 or not 1 / 1.3 <= r["sd"] <= 1.3]
    right = [r["verdict"] for r in ended if r["mean"] < 0.15 and abs(r["sd"] - 1) < 0.1 and r["ess"] >= 400]
    print(f"{title}: {len(results)} runs, of which {len(results) - len(ended)} stopped as diverged")
    for name, verdicts in [("wrong", wrong), ("right", right)]:
        print(f"  {len(verdicts)} {name}:", ", ".join(f"{verdicts.count(v)} {v}" for v in sorted(set(verdicts))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("posteriordb", type=Path)
    parser.add_argument("--half", choices=["fixing", "held-out"])
    parser.add_argument("--models", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=argparse.FileType("w"), default="-", help="gets a line for each run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for title, half in zip(["fixing", "held-out"], problems(options.posteriordb), strict=True):
        results = []
        for name, problem in half.items() if options.half in (None, title) else []:
            for index, setting in enumerate(settings(problem, name) if name in (options.models or half) else []):
                with quiet_lightning():
                    results.append(outcome(problem, 1000 * options.seed + index, setting))
                line = {"model": name, **results[-1], "settings": str(setting)}
                print(json.dumps(line, ensure_ascii=False), file=options.log, flush=True)
        if results:
            tally(title, results)


if __name__ == "__main__":
    main()
