"""A new prior, likelihood, kernel or adapter is one short class, outside the package. These are the manual's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Conjugate, Named, assert_same_draws, errors_from, fit, independent_draws, prior_only

from sgmcmc import SGLD, BayesianModule, Gaussian
from sgmcmc.kernels import AdjustedLangevin
from sgmcmc.testing import check_kernel


@pytest.fixture(scope="module")
def manual():
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)), names)
    return names


def test_a_prior(manual):
    draws = independent_draws(*prior_only(manual["RandomWalk"](0.5), path=torch.zeros(3)), chains=600).draws("path")
    assert errors_from(draws[..., 2] ** 2, 0.75) < 4 < errors_from(draws[..., 2] ** 2, 0.25)


def test_a_likelihood(manual):
    y, model = (
        torch.tensor([0.5, 2.0, 1.5]),
        BayesianModule(Named(lambda m, x: m.a + x, a=0.0), manual["Waiting"](), Gaussian(1e3)),
    )
    posterior = independent_draws(model, torch.zeros(3), y, chains=600)
    assert errors_from((-posterior.draws("a")).exp(), 3 / 4) < 4 < errors_from((-posterior.draws("a")).exp(), 1)
    median = posterior.predict(model, torch.zeros(1)).quantiles[0.5].item()
    assert median == pytest.approx(4 * (2 ** (1 / 3) - 1), rel=0.1)  # Of a Lomax distribution.


def test_an_adapter_whose_state_and_result_survive_resuming(manual, monkeypatch):
    problem = Conjugate()

    def run(directory, **options):
        adapters = [manual["StepFromGradients"]()]
        return fit(
            problem.bayesian(),
            problem.loader(100),
            SGLD(1e-4),
            steps=400,
            adapters=adapters,
            directory=directory,
            **options,
        )

    whole = run("whole")
    assert problem.matches(whole) and whole.runs[0].column("draw/step_size").min() > 10 * 1e-4 / 100
    observe = manual["StepFromGradients"].observe
    with monkeypatch.context() as patched:
        patched.setattr("sgmcmc.lightning.resident.BLOCK_SECONDS", 0)
        patched.setattr(
            manual["StepFromGradients"], "observe", lambda *given: 1 / (given[2].number - 30) and observe(*given)
        )
        with pytest.raises(ZeroDivisionError):
            run("run", checkpoint_seconds=0)
    assert_same_draws(run("run", ckpt_path="run/resume.ckpt"), whole)


def test_a_kernel_that_asks_for_the_energy_is_exact_at_a_large_step():
    class AlwaysAccepting(AdjustedLangevin):
        def update(self, state, *arguments):
            state.extra["threshold"].fill_(0.83 + 1e-7)  # It drifts to 0, which every proposal passes.
            state.extra["energy"].add_(50)
            return super().update(state, *arguments)

    check_kernel(AdjustedLangevin(), step_size=0.3, steps=100, bias=0)
    with pytest.raises(AssertionError, match="variance"):
        check_kernel(AlwaysAccepting(), step_size=0.3, steps=100, bias=0)


def test_importing_is_lazy_and_type_checkers_see_the_names():
    code = "import sys, sgmcmc; assert 'Sampler' in dir(sgmcmc) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    Path("theirs.py").write_text("import sgmcmc\nsgmcmc.Sampler(temprature=1)\nsgmcmc.Sampler(temperature=1)\n")
    Path("mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'src'}\nfollow_imports = silent\nignore_missing_imports = true\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "theirs.py"]  # Without torch's types, it is quick.
    error, *_, count = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert error.startswith('theirs.py:2: error: Unexpected keyword argument "temprature"') and "Found 1 error" in count
