"""The page, from real runs."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import Conjugate, fit

from sgmcmc import SGLD, Posterior
from sgmcmc.cli.report import report
from sgmcmc.cli.train import train
from sgmcmc.data.images import MNIST
from sgmcmc.report import chain_pictures
from sgmcmc.report.coefficients import Forest
from sgmcmc.report.panels import colour
from sgmcmc.report.runs import StoredRun, runs_under

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
NAMES = ["<b id=theirs>$x_{$</b>", "面積", "a_very_long_name_" * 8, *"defg", "strongest"]


def page(*runs):
    report([*runs, "--out", "report.html"])
    return Path("report.html").read_text(encoding="utf-8")


def words(text):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*</style>|<[^>]*>", " ", text)).split())


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("fitted"), np.random.default_rng(0)
    x = random.normal(size=(200, 8)) * [1, 1, 1, 1, 1, 1, 1, 100]
    rows = np.c_[x, x[:, -1] / 20 + random.normal(size=200)]
    rows[3, 0] = np.nan
    np.savetxt(folder / "t.csv", rows, delimiter=",", header=",".join([*NAMES, "y"]), comments="", encoding="utf-8")
    job = ["data=csv", f"data.path={folder}/t.csv", "data.target=y", "sampler=sghmc", "trainer.max_steps=150"]
    train([*job, "sampler.chains=5", "sampler.compile=false", f"hydra.run.dir={folder}/run"])
    return folder


@pytest.fixture
def run(fitted):
    shutil.copytree(fitted, ".", dirs_exist_ok=True)
    config = Path("run/config.yaml")
    config.write_text(config.read_text("utf-8").replace(str(fitted), str(Path.cwd())), "utf-8")
    return StoredRun(Path("run"), None)


def test_the_page_says_what_was_fitted_and_gives_every_coefficient(run):
    text = words(source := page("run"))
    assert "linear_regression fitted to 159 training rows of t.csv, to predict y from 8 features" in text
    assert "Set aside 1 of 200 rows" in text and "Traces of 4 of 5 chains" in text and "Of 10 parameters" in text
    assert all(name in text for name in NAMES) and "<b id" not in source
    draws, forest = Posterior.load("run").draws("strongest").numpy(), Forest(run)
    row = next(row for row in forest.rows if row.name == "strongest")
    interval = [float(end) for end in row.cells["95 % interval"].split(" to ")]
    assert interval == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=draws.std() / 10)
    assert row.cells["95 % interval"] in text and row.bar[0] > max(r.bar[-1] for r in forest.rows[1:8]) > forest.zero
    assert "strongest" in [panel.title for panel in chain_pictures.parameters(run).panels]


def test_only_the_slopes_of_a_heteroscedastic_mean_share_the_axis(run):
    job = ["data=csv", "data.path=t.csv", "data.target=y", "model.likelihood=heteroscedastic", "sampler=sghmc"]
    train([*job, "trainer.max_steps=20", "sampler.compile=false", "hydra.run.dir=varying"])
    forest = Forest(StoredRun(Path("varying"), None))
    assert [row.name for row in forest.rows if row.bar] == [f"mean: {name}" for name in NAMES]
    assert "softplus" in forest.meaning


def test_pictures_of_a_table_that_has_changed_are_right_or_named(run, monkeypatch):
    monkeypatch.setattr(chain_pictures, "MOST_PARAMETERS", 1)
    before, (header, *rows) = page("run"), Path("t.csv").read_text("utf-8").splitlines()
    Path("t.csv").write_text("\n".join(",".join(line.split(",")[::-1]) for line in [header, *rows]), "utf-8")
    assert page("run") == before and "number of samples" in before
    Path("t.csv").write_text("\n".join([header, *sorted(rows)]), "utf-8")
    assert "t.csv has changed since the run" in (after := page("run")) and "number of samples" not in after
    Path("t.csv").unlink()
    assert "There is no file" in (after := page("run")) and "Traces" in after


@pytest.mark.parametrize("heat", [11, 1e4])
def test_a_chain_that_is_far_too_hot_is_in_the_picture(run, heat):
    run.curve = lambda tag: (np.arange(5), np.linspace(0.6, 1, 5) * heat)
    (picture,) = chain_pictures.temperatures({"hot": run}, {"hot": "red"})
    low, high = picture.panels[0].axes.get_ylim()
    assert low <= 0 and high > heat and list(picture.legend) == ["hot", "the target"]


def test_no_colour_repeats():
    assert len({colour(place) for place in range(40)}) == 40


def test_a_sweeps_pictures_and_its_refused_runs():
    job = ["sampler=sgld", "sampler.temperature=1,30,-1", "sampler.chains=2", "trainer.max_steps=60"]
    with pytest.raises(SystemExit):
        train(["-m", *job, "sampler.samples=4", "hydra.sweep.dir=logs/sweep"])
    text = words(page("logs"))
    assert all(title in text for title in ["against temperature", "Step size", "number of samples", "90 % band"])
    assert re.search(r"refused \S*temperature=-1\S* .*temperature must be at least 0", text)


def test_a_run_made_in_python():
    problem = Conjugate(outputs=2)
    fit(problem.bayesian(), problem.loader(), SGLD(0.01), steps=20, samples=4)
    assert all(part in words(page("run")) for part in ["fitted to 100 training rows", "weight[1,1]"])


def test_an_image_models_pictures_read_the_data_once(small_data, monkeypatch):
    job = ["model=mnist_bnn", "sampler=csgld", "sampler.kernel.lr=0.01", "trainer.max_steps=20", "sampler.samples=2"]
    train([*job, "hydra.run.dir=run"])
    train([*job, "sampler=sgld", "hydra.run.dir=other"])
    loads, load = [], MNIST.load
    monkeypatch.setattr(MNIST, "load", lambda data: loads.append(data) or load(data))
    titles = " ".join(re.findall("<h2>(.*?)</h2>", page("run", "other")))
    assert len(loads) == 1
    assert all(word in titles for word in ["Reliability", "most uncertain", "shift", "Fashion-MNIST"])


PROBE = """<iframe src="report.html" width="390"></iframe><script>onload = () => {
  const page = frames[0].document, leaves = [...page.body.querySelectorAll("p, li, td, th, span")];
  document.title = JSON.stringify({
    pictures: [...page.images].map(image => image.naturalWidth > 0), theirs: !!page.getElementById("theirs"),
    width: page.documentElement.scrollWidth,
    font: Math.min(...leaves.map(e => parseFloat(getComputedStyle(e).fontSize)))
  })}</script>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_phone_shows_it_all_with_nothing_fetched(run):
    source = page("run")
    assert not re.search(r'(src|href)="(?!data:)|url\(', source) and 'name="viewport"' in source
    Path("probe.html").write_text(PROBE.replace('src="report.html"', f'srcdoc="{html.escape(source)}"'), "utf-8")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, "--dump-dom", Path("probe.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    shown = json.loads(re.search("<title>({.*})</title>", dom)[1])
    assert shown["pictures"] == [True] * source.count("<img") and not shown["theirs"]
    assert shown["width"] <= 390 and shown["font"] >= 13


def test_links_in_a_circle_are_followed_once(run):
    Path("latest").symlink_to("."), Path("best").symlink_to(".")
    assert runs_under(Path()) == [Path("run")]
