"""The code in the docs, run as a reader would run it."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, summary

from sgmcmc import Posterior
from sgmcmc.cli.report import report
from sgmcmc.cli.train import train

THEIR_DATA = """
class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader

    def val_dataloader(self):
        return loader
"""

RELEASED = ROOT / "tests/stored_runs/release-0.1-docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", ["own-module", "kernels"])
def test_the_programs_that_release_0_1_showed_are_among_those_run_here(page):
    for language in ("python", "yaml", "sh"):
        released = blocks(RELEASED / f"{page}.txt", language)
        assert released == [block for block in blocks(f"{page}.md", language) if block in released]


def test_ones_own_priors_and_likelihood():
    names = {"__name__": "__main__"}
    exec("\n".join(blocks("own-model.md", "python")), names)
    posterior, tau = names["posterior"], names["tau"]
    assert posterior.verdict == "no problem found" and posterior.summary["diagnostics"]["ess"] >= 2000
    for draws, mean, sd in [(tau, 3.602, 3.198), (posterior.draws("mu"), 4.411, 3.309)]:  # posteriordb's reference.
        assert abs(draws.mean() - mean) < 0.15 * sd and abs(draws.std() / sd - 1) < 0.1
    assert tau.min() > 0 and names["scores"]["coverage"] == 1 and names["prediction"].sd.shape == (8,)
    report([str(posterior.runs[0].directory), "--out", "report.html"])
    assert "tau" in Path("report.html").read_text(encoding="utf-8")


def follow_command_line(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    for block in blocks(page, "yaml"):
        path = Path(block.splitlines()[0].removeprefix("# "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
    commands = [shlex.split(line)[2:] for block in blocks(page, "sh") for line in block.splitlines()]
    for command in commands:
        train(command)
    return commands


def test_from_a_lightning_script_to_a_posterior():
    names = {"__name__": "__main__"}
    exec("\n".join(blocks("own-module.md", "python")), names)
    assert (names["prediction"].probabilities.argmax(1) == names["y"]).float().mean() > 0.9
    assert names["probabilities"].shape == (256, 2)
    assert names["weights"].shape == (1, 20, 2, 16) and names["logits"].shape == (1, 20, 256, 2)
    assert Posterior.load("head").names == ["head.weight", "head.bias"] and summary("fast")["chains"] == 16
    assert names["theta"].square().mean().item() == pytest.approx(0.338, abs=0.06)


def test_their_module_from_the_command_line(monkeypatch):
    Path("my_project.py").write_text(blocks("own-module.md", "python")[0] + THEIR_DATA)
    (command,) = follow_command_line("own-module.md", monkeypatch)
    train([*command, "+sampler.likelihood._target_=sgmcmc.Categorical", "model.prior.std=0.7", "hydra.run.dir=run"])
    assert summary()["metrics"]["val/nll"] < 0.7 and "std=0.7" in Posterior.load("run").target["prior"]
    train(["resume=run", "trust=true", "trainer.max_epochs=15"])
    assert summary()["steps"] == 60
    del sys.modules["my_project"]


def test_writing_a_kernel(monkeypatch):
    code = blocks("kernels.md", "python")
    exec("\n".join(code), {})
    Path("my_kernel.py").write_text(code[0], encoding="utf-8")
    follow_command_line("kernels.md", monkeypatch)
    train(["--config-dir", "conf", "sampler=averaged", "trainer.max_steps=6000", "hydra.run.dir=whole"])
    resumed, whole = Posterior.load("compared/linear_regression_averaged"), Posterior.load("whole")
    assert resumed.steps.max() == 6000 and (resumed.draws("x")[:, -1] == whole.draws("x")[:, -1]).all()
    assert summary("compared/linear_regression_averaged")["verdict"] == "no problem found"


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text(encoding="utf-8")):
            assert target.startswith("http") or (page.parent / target).exists(), (page, target)
