"""Verdicts, ranks and names, from run folders that are written by hand."""

import csv
import shutil
from pathlib import Path

import pytest
import yaml

from sgmcmc.cli.report import report
from sgmcmc.report import findings
from sgmcmc.report.comparison import Comparison
from sgmcmc.report.runs import StoredRun, runs_under
from sgmcmc.report.text import with_error
from sgmcmc.runs import files


def store(sampler, nll, seed=0, model=None, table="a.csv", rows="aaaa", schema=None, lr=None, **summary):
    folder = Path("logs", f"run{len(list(Path().glob('logs/*'))):02}")
    names = {"model": "mlp", "data": "csv", "sampler": sampler, "variant": None}
    config = {
        "seed": seed,
        "data_dir": "data",
        "init_from": None,
        "trainer": {"max_epochs": None, "max_steps": 100},
        "model": model or {},
        "sampler": {"kernel": {"lr": lr}},
        "data": {"path": f"/home/{table}"},
    }
    files.write_text(
        folder / files.CONFIG, yaml.safe_dump(config | {"schema": schema or {}, "names": names}, sort_keys=False)
    )
    files.write_json(folder / files.MANIFEST, {"id": folder.name, "steps": 100, "target": {"data": rows}})
    done = {"verdict": "no problem found", "metrics": {"val/nll": nll, "test/nll": nll + 1} if nll else {}}
    files.write_json(
        folder / files.SUMMARY,
        {"status": "complete", "seed": seed} | (done if "status" not in summary else {}) | summary,
    )
    return folder


def compared():
    return Comparison([StoredRun(run, None) for run in runs_under(Path("logs"))])


def table(*options):
    report(["logs", *options, "--out", "table.csv"])
    return list(csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines()))


def test_finished_seeds_count_and_a_copy_does_not():
    store("sgd", 0.30), store("sgd", 0.32, seed=1)
    shutil.copytree(store("sgld", 0.20), "logs/the copy")
    store("sgld", 0.22, seed=1), store("sgld", 0.22, seed=1), store("sgld", None, seed=2, status="interrupted", steps=7)
    best, second = table()
    assert (best["configuration"], best["seeds"], second["configuration"]) == ("sgld", "2", "sgd")
    assert [float(best["NLL"]), float(best["NLL s.e."])] == pytest.approx([1.21, 0.01])
    assert findings.winner(compared().rows).startswith(
        "sgld has the lowest validation NLL, 0.210 ± 0.010: 0.10 below sgd, which is more than two standard errors"
    )
    assert compared().cells()[1][1] == "2 of 3" and len(compared().copies) == 2


def test_every_run_has_its_verdict_and_the_reason():
    store("auto", 0.3, diagnostics={"r_hat": 1.002, "ess": 900.4})
    store("csgld", 0.3, verdict="convergence not shown", advice=["R-hat is 2.3: run more cycles."])
    store("sgld", None, status="diverged", warnings=["The weights are not finite."])
    store("sghmc", None, status="interrupted", steps=7)
    files.write_json(Path("logs/lr=-1/summary.json"), {"status": "refused", "warnings": ["lr must be above 0."]})
    files.write_text(store("vi", 0.1) / files.SUMMARY, "{")
    found = {each.runs: f"{each.verdict}: {each.reason}" for each in findings.judgements(compared())}
    assert found.pop("vi").startswith("unreadable: ") and found == {
        "auto": "no problem found: R-hat is at most 1.002, with at least 900 effective samples.",
        "csgld": "convergence not shown: R-hat is 2.3: run more cycles.",
        "sgld": "diverged: The weights are not finite.",
        "sghmc": "interrupted: It has taken 7 of 100 steps, and counts only once it has finished.",
        "lr=-1": "refused: lr must be above 0.",
    }
    assert len(table()) == 6


def test_an_unreliable_run_is_never_the_best():
    store("sgld", 0.1, lr=0.5, verdict="unreliable"), store("sgld", 0.3, lr=0.01), store("sgld", 0.2, lr=0.1)
    assert [(row["configuration"], row["best"]) for row in table("--best")] == [("sgld lr=0.1", "True")]
    assert "unreliable and so not ranked: sgld lr=0.5" in findings.winner(compared().rows)
    for suffix in ("md", "tex"):
        report(["logs", "--out", f"table.{suffix}"])
    assert (
        r"| sgld lr=0.1 \* | 1 |" in Path("table.md").read_text()
        and "sgld lr=0.1 * & 1" in Path("table.tex").read_text()
    )


def test_nothing_is_ranked_without_a_score():
    store("sgld", None, lr=0.5, verdict="unreliable"), store("sgld", None, lr=0.1)
    assert [row["best"] for row in table("--best")] == ["False", "False"]
    assert findings.winner(compared().rows) == "Nothing is ranked: no run has a validation score."


def test_only_runs_on_the_same_rows_are_ranked_against_each_other():
    store("sgld", 0.5, schema={"targets_checksum": "same"})
    store("auto", 0.4, rows="bbbb", schema={"targets_checksum": "same"})  # Another encoding of those rows.
    store("sgld", 0.1, table="b.csv", rows="cccc"), store("sgld", 0.2, table="b.csv", rows="dddd")
    assert [[row.name for row in rows] for rows in compared().by_data().values()] == [
        ["auto on a.csv", "sgld on a.csv"],
        ["sgld on b.csv (cccc)"],
        ["sgld on b.csv (dddd)"],
    ]


def test_names_are_made_of_the_swept_values():
    priors = [{"_target_": "sgmcmc.Gaussian", "std": 1.0}, {"_target_": "sgmcmc.GaussianGamma", "shape": 1.0}]
    for hidden in ([10], [10, 10]):
        for prior in priors:
            store("auto", 0.1, model={"hidden": hidden, "prior": prior})
    assert [row["configuration"] for row in table()] == [
        f"auto hidden={hidden} prior={prior}"
        for hidden in ("[10]", "[10,10]")
        for prior in ("gaussian", "gaussian_gamma")
    ]


@pytest.mark.parametrize(
    ("mean", "error", "text"),
    [
        (0.2164, 2.6e-5, "0.216400 ± 0.000026"),
        (624.0, 381.0, "620 ± 380"),
        (1.5, 1e-12, "1.500"),
        (-0.001, 0.52, "0.00 ± 0.52"),
    ],
)
def test_a_number_has_the_digits_that_its_error_allows(mean, error, text):
    assert with_error(mean, error) == text
