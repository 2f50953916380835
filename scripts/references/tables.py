"""train.py on tables, against Stan's reference draws and NumPyro's NUTS. Its times include start-up."""

import json
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
from arviz_stats.base import array_stats
from references.agreement import Moments
from references.models import joined, reference
from scipy import special
from shared import run_train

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


def fit(run, table, target, *overrides):
    return run_train(run, "data=csv", f"data.path={table}", f"data.target={target}", *overrides)


def check_posteriordb(path, names):
    entries = json.loads((path / "reference.json").read_text())
    for name in names or entries:
        entry = entries[name]
        with tempfile.TemporaryDirectory() as run:
            summary, seconds = fit(run, path / f"{name}.csv", entry["target"], "data.holdout=0", "data.batch_size=32")
        ours = Moments.of_entries(summary["parameters"][key] for key in entry["posterior"])
        r_hat = summary["diagnostics"]["r_hat"]
        print(f"{name}: {ours.against(reference(entry))}, R-hat {r_hat:.4f}, {seconds:.0f} s; {summary['chosen']}")


def check_public(path, names, nuts):
    """Only the target is named, and for a class or a count the model."""
    for name in names or TABLES:
        target, model = TABLES[name]
        with tempfile.TemporaryDirectory() as run:
            summary, seconds = fit(run, path / f"{name}.csv", target, *model)
            found = ", ".join(f"{key} {value:.4g}" for key, value in summary["diagnostics"].items())
            print(
                f"{name}: {seconds:.0f} s, {summary['steps']} steps, {len(summary['parameters'])} parameters, {found}"
            )
            compared = f"; NUTS: {against_nuts(Path(run))}" if nuts else ""
            print(f"  {summary['verdict']}{compared}", *summary["warnings"], flush=True)


def against_nuts(run):
    from references import nuts

    config = load(run, trust=False)
    theirs = nuts.on_a_table(config, rebuild(config)[1].splits["train"])
    ours = joined("network.weight", "network.bias")(Posterior.load(run))
    return Moments.of_draws(ours).against(Moments.of_draws(theirs))


def made_up_data(rows, columns):
    """Standardised columns, so that both sides put the prior on the same scale."""
    random, places = np.random.default_rng(0), np.arange(columns)
    x = random.normal(size=(rows, columns)) @ np.linalg.cholesky(0.9 ** np.abs(places[:, None] - places)).T
    x = ((x - x.mean(0)) / x.std(0)).round(4)
    return x, (random.random(rows) < special.expit(x @ random.normal(0, 0.3, columns) - 0.5)).astype(int)


def race(rows, columns, draws):
    """In effective draws a second. Both times include the warm-up and compiling."""
    from references import nuts

    def rate(name, sizes, seconds):
        least = min(sizes)
        print(f"{name}: least ESS {least:.0f} in {seconds:.0f} s, {least / seconds:.1f} a second", flush=True)
        return least / seconds

    x, y = made_up_data(rows, columns)
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        database.register("data", {f"x{k}": column.copy() for k, column in enumerate(x.T)} | {"y": y})
        database.table("data").to_csv(f"{folder}/data.csv")
        summary, seconds = fit(f"{folder}/run", f"{folder}/data.csv", "y", *CLASSES, "data.holdout=0")
    ours = summary["parameters"].values()
    our_rate, started = rate("auto", [each["ess"] for each in ours], seconds), time.perf_counter()
    theirs = nuts.at_its_defaults(x, y, draws)
    seconds = time.perf_counter() - started
    their_rate = rate("NUTS", array_stats.ess(theirs.T[:, None]), seconds)
    print(f"{our_rate / their_rate:.1f}× as many; R-hat {max(each['r_hat'] for each in ours):.4f}")
    print(Moments.of_entries(ours).against(Moments.of_draws(theirs)))
