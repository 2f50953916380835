"""The tutorials, run as a reader would run them, and what their text says of the results.

With SGMCMC_NEW_PICTURES=1 their pictures replace those in docs/images.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, said

from sgmcmc.cli.report import report
from sgmcmc.cli.train import train


def followed(page):
    text, names = (ROOT / "docs" / page).read_text(encoding="utf-8"), {"__name__": "__main__"}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.S):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else []:
            _, command, *arguments = shlex.split(line)
            {"train": train, "report": report}[command](arguments)
    pictures = sorted(Path().glob("*.png"))
    assert [path.name for path in pictures] == sorted(re.findall(r"\]\(\.\./images/(.*?)\)", text))
    for path in pictures if os.environ.get("SGMCMC_NEW_PICTURES") else []:
        shutil.copy(path, ROOT / "docs/images")
    return names


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")


def test_a_first_network():
    names = followed("tutorials/first-network.md")
    assert names["posterior"].verdict != "unreliable" and names["scores"]["nll"] < min(0.32, names["adam_nll"] / 1.5)
    epistemic, distance = names["prediction"].epistemic, names["grid"].norm(dim=1)
    assert names["scores"]["ece"] < 0.08 and epistemic[distance > 5].mean() > epistemic[distance < 2].mean()


def test_a_model_with_ones_own_priors():
    names = followed("tutorials/own-priors.md")
    assert names["posterior"].verdict == "no problem found" and names["low"] < 8 < names["high"]
    assert 0.8 <= names["coverage"] <= 1


def test_comparing_samplers():
    names = followed("tutorials/comparing-samplers.md")
    runs, efficiency = names["runs"], names["efficiency"]
    assert all("R-hat" in runs[f"{name}, step × 0.1"].summary["warnings"][0] for name in ("sgld", "sghmc"))
    assert "too hot" in said(runs["sgld, step × 10"]) and efficiency["sgld, step × 10"] > efficiency["sgld, step × 1"]
    assert runs["auto"].verdict == runs["sghmc, step × 10"].verdict == "no problem found"
    assert "acceptance" in runs["auto"].summary["diagnostics"] and Path("report.html").exists()


def test_predicting_with_dict_batches_and_no_forward():
    names = followed("predicting.md")
    assert names["scores"]["accuracy"] > 0.9 and names["prediction"].probabilities.argmax(2).tolist() == [[1, 2, 0]]
    assert names["logits"].argmax(2).tolist() == [[1, 2, 0]]
