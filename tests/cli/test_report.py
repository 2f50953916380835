import csv
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import summary

from sgmcmc.cli.report import report
from sgmcmc.cli.train import train

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


def page(*runs):
    report([*runs, "--out", "report.html"])
    return Path("report.html").read_text(encoding="utf-8")


def test_seeds_are_one_row_and_the_best_is_chosen_on_validation():
    grid = ["sampler=sgld", "sampler.temperature=1,30", "seed=0,1", "sampler.chains=2", "trainer.max_steps=200"]
    train(["-m", *grid, "hydra.sweep.dir=sweep"])
    for suffix in ("csv", "md", "tex"):
        report(["sweep", "--out", f"table.{suffix}"])
    cold, hot = csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines())
    values = [summary(f"sweep/linear_regression_sgld_temperature=1_seed={k}")["metrics"]["test/nll"] for k in (0, 1)]
    assert (cold["configuration"], cold["seeds"], cold["best"], hot["best"]) == (
        "sgld temperature=1",
        "2",
        "True",
        "False",
    )
    assert [float(cold["NLL"]), float(cold["NLL s.e."])] == pytest.approx(
        [statistics.mean(values), abs(np.diff(values)[0]) / 2]
    )
    assert r"90 \% coverage" in Path("table.tex").read_text() and len(Path("table.md").read_text().splitlines()) == 4
    report(["sweep", "--best", "--out", "best.md"])
    assert Path("best.md").read_text().splitlines() == Path("table.md").read_text().splitlines()[:3]
    titles = " ".join(re.findall("<h2>(.*?)</h2>", page("sweep")))
    assert all(word in titles for word in ["against temperature", "Traces", "Step size", "number of samples", "band"])


def test_runs_on_different_data_are_not_ranked_against_each_other():
    job = ["sampler=sgld", "sampler.chains=1", "trainer.max_steps=30"]
    train([*job, "hydra.run.dir=line"])
    for number, name in enumerate(["a.csv", "b.csv", "b.csv"]):  # The second b.csv has other contents.
        rows = np.random.default_rng(number).normal(size=(40, 2))
        np.savetxt(name, rows, delimiter=",", header="x,y", comments="")
        train([*job, "data=csv", f"data.path={name}", "data.target=y", f"hydra.run.dir=table{number}"])
    runs = ["line", "table0", "table1", "table2"]
    report([*runs, "--best", "--out", "table.csv"])
    names = [row["configuration"] for row in csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines())]
    assert names[:2] == ["sgld on line", "sgld on csv a.csv"] and len(set(names)) == 4
    assert "lowest validation NLL" not in page(*runs[:2])


def test_an_image_models_pictures(small_data):
    job = ["model=mnist_bnn", "sampler=csgld", "sampler.kernel.lr=0.01", "trainer.max_steps=20", "sampler.samples=2"]
    train([*job, "hydra.run.dir=run"])
    titles = " ".join(re.findall("<h2>(.*?)</h2>", page("run")))
    assert all(word in titles for word in ["Reliability", "most uncertain", "shift", "Fashion-MNIST"])


def hostile_report():
    random, name = np.random.default_rng(0), "<b id=theirs>$x_{$</b>"
    Path("t.csv").write_text(f"{name},y\n" + "".join(f"{x},{x + random.normal()}\n" for x in range(40)))
    job = [
        "data=csv",
        "data.path=t.csv",
        "data.target=y",
        "sampler=sgld",
        "sampler.kernel.lr=1e-7",
        "trainer.max_steps=50",
    ]
    train([*job, "hydra.run.dir=run"])
    Path("run/summary.json").write_text(
        Path("run/summary.json").read_text().replace('"warnings": [', f'"warnings": ["{name}",')
    )
    return page("run")


def test_users_names_stay_text_and_missing_data_cost_only_pictures():
    assert "&lt;b id=theirs&gt;" in (html := hostile_report()) and "<b id" not in html
    Path("t.csv").unlink()
    assert "Traces" in (html := page("run")) and "There is no file" in html


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_shows_every_picture_with_nothing_fetched():
    html = hostile_report()
    assert not re.search(r'(src|href)="(?!data:)', html)
    probe = "<script>onload = () => document.title = [...document.images].map(i => i.naturalWidth > 0)</script>"
    Path("report.html").write_text(html + probe, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, "--dump-dom", Path("report.html").absolute().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert (
        re.search("<title>(.*)</title>", shown)[1].split(",") == ["true"] * html.count("<img")
        and 'id="theirs"' not in shown
    )
