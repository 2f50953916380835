"""sampler=auto against NumPyro's NUTS on a large logistic regression, in effective samples per second.

pip install numpyro && python scripts/benchmark_nuts.py [--rows 500000] [--columns 50]

Both times include warm-up and compilation; train.py's also includes start-up and reading the CSV file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro import distributions
from scipy import special

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]
PRIOR_SD = 2.5


def make_data(rows, columns):
    """Standardised columns, so that both sides put the prior on the same scale."""
    random, places = np.random.default_rng(0), np.arange(columns)
    x = random.normal(size=(rows, columns)) @ np.linalg.cholesky(0.9 ** np.abs(places[:, None] - places)).T
    x = ((x - x.mean(0)) / x.std(0)).round(4)
    return x, (random.random(rows) < special.expit(x @ random.normal(0, 0.3, columns) - 0.5)).astype(int)


def ours(x, y):
    with tempfile.TemporaryDirectory() as folder:
        database = duckdb.connect()
        database.register("data", {f"x{k}": column.copy() for k, column in enumerate(x.T)} | {"y": y})
        database.table("data").to_csv(f"{folder}/data.csv")
        overrides = ["model=logistic_regression", "data=csv", f"data.path={folder}/data.csv", "data.target=y"]
        start = time.perf_counter()
        subprocess.run(
            [*TRAIN, *overrides, "data.holdout=0", f"hydra.run.dir={folder}/run"], check=True, stdout=subprocess.DEVNULL
        )
        seconds = time.perf_counter() - start
        found = json.loads(Path(folder, "run/summary.json").read_text())["parameters"].values()
    return {key: np.array([parameter[key] for parameter in found]) for key in ("mean", "sd", "ess", "r_hat")}, seconds


def nuts(x, y, draws):
    def model(x, y):
        weights = numpyro.sample("weights", distributions.Normal(0, PRIOR_SD).expand([x.shape[1] + 1]))
        numpyro.sample("y", distributions.Bernoulli(logits=weights[0] + x @ weights[1:]), obs=y)

    start = time.perf_counter()
    run = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=draws // 2, num_samples=draws, progress_bar=False)
    run.run(jax.random.key(0), jax.numpy.array(x), jax.numpy.array(y))
    weights = np.array(run.get_samples()["weights"], dtype=float)
    seconds = time.perf_counter() - start
    return {"mean": weights.mean(0), "sd": weights.std(0), "ess": array_stats.ess(weights.T[:, None])}, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--draws", type=int, default=1000, help="of NUTS, after half as many of warm-up")
    options = parser.parse_args()
    x, y = make_data(options.rows, options.columns)
    results, rates = {}, {}
    for name, sample in [("auto", ours), ("NUTS", lambda x, y: nuts(x, y, options.draws))]:
        results[name], seconds = sample(x, y)
        rates[name] = results[name]["ess"].min() / seconds
        print(
            f"{name}: least ESS {results[name]['ess'].min():.0f} in {seconds:.0f} s, {rates[name]:.1f} a second",
            flush=True,
        )
    auto, reference = results.values()
    print(f"{rates['auto'] / rates['NUTS']:.1f}× as many; R-hat {auto['r_hat'].max():.4f}")
    print(f"means within {np.abs((auto['mean'] - reference['mean']) / reference['sd']).max():.3f} sd")
    print(f"sds within {np.abs(auto['sd'] / reference['sd'] - 1).max():.1%}")


if __name__ == "__main__":
    main()
