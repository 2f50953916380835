"""Fourteen public tables with only their target named: time, verdict, and agreement with NumPyro's NUTS.

python scripts/check_tables.py FOLDER [NAME ...] [--nuts]

FOLDER holds the tables as NAME.csv, as they are published. --nuts needs the benchmark extra.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sgmcmc import Posterior
from sgmcmc.cli.building import rebuild
from sgmcmc.cli.config import load

CLASSES, COUNTS = ["model=logistic_regression"], ["model.likelihood=poisson"]
TABLES = {
    "adult": ("income", CLASSES),
    "ames": ("SalePrice", []),
    "bike": ("cnt", ["model.likelihood=negative_binomial"]),
    "credit": ("default", CLASSES),
    "diamonds": ("price", []),
    "epil": ("y", COUNTS),
    "insurance": ("charges", []),
    "mpg": ("mpg", []),
    "penguins": ("body_mass_g", []),
    "rare": ("y", CLASSES),
    "taxis": ("fare", []),
    "titanic": ("survived", CLASSES),
    "wine": ("quality", []),
    "wisconsin": ("diagnosis", CLASSES),
}


def against_nuts(run):
    """The worst difference of means, in sds, and of sds, over the weights. The model is written again for NumPyro."""
    import jax
    import numpyro
    from numpyro import distributions as dist

    numpyro.enable_x64()
    config = load(Path(run), trust=False)
    train, schema, kind = rebuild(config)[1].splits["train"], config["schema"], config["model"].get("likelihood")
    x, y = np.column_stack([train.inputs, np.ones(len(train))]), train.targets.numpy()

    def model():
        flat = dist.ImproperUniform(dist.constraints.real, (), (x.shape[1],))
        output = x @ numpyro.sample("weights", dist.Normal(0, 2.5).expand(x.shape[1:]) if "classes" in schema else flat)
        if "classes" in schema:
            law = dist.Bernoulli(logits=output)
        elif kind == "poisson":
            law = dist.Poisson(schema["offset"] * jax.numpy.exp(output))
        elif kind == "negative_binomial":
            law = dist.NegativeBinomial2(
                schema["offset"] * jax.numpy.exp(output), numpyro.sample("root", dist.Exponential(1)) ** -2
            )
        else:
            sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
            law = dist.Normal(schema["offset"] + schema["unit"] * output, schema["unit"] * sigma)
        numpyro.sample("y", law, obs=y)

    nuts = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model, dense_mass=True), num_warmup=1000, num_samples=6000, progress_bar=False
    )
    nuts.run(jax.random.key(0))
    theirs, posterior = np.asarray(nuts.get_samples()["weights"]), Posterior.load(run)
    ours = np.column_stack([posterior.draws(f"network.{name}").flatten(0, 1).flatten(1) for name in ("weight", "bias")])
    mean, sd = np.abs(ours.mean(0) - theirs.mean(0)) / theirs.std(0), np.abs(ours.std(0) / theirs.std(0) - 1)
    return f"; NUTS: means within {mean.max():.3f} sd, sds within {sd.max():.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TABLES))
    parser.add_argument("--nuts", action="store_true")
    options = parser.parse_args()
    for name in options.names:
        (target, model), started = TABLES[name], time.perf_counter()
        with tempfile.TemporaryDirectory() as run:
            job = ["data=csv", f"data.path={options.folder / name}.csv", f"data.target={target}", *model]
            command = [sys.executable, Path(__file__).parents[1] / "train.py", *job, f"hydra.run.dir={run}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds, summary = time.perf_counter() - started, Posterior.load(run).summary
            found = ", ".join(f"{key} {value:.4g}" for key, value in summary["diagnostics"].items())
            print(
                f"{name}: {seconds:.0f} s, {summary['steps']} steps, {len(summary['parameters'])} parameters, {found}"
            )
            print(
                f"  {summary['verdict']}{against_nuts(run) if options.nuts else ''}", *summary["warnings"], flush=True
            )


if __name__ == "__main__":
    main()
