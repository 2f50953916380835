"""Writes the runs of `release-0.1/` into the working folder. Run it with that release installed."""

import json
import os
import random
import shutil
import signal
import warnings
from contextlib import suppress
from pathlib import Path

import own_module
from sgmcmc.sampling.chain import Chain

from sgmcmc import Categorical, Posterior
from sgmcmc.cli.predict import predict
from sgmcmc.cli.train import train
from sgmcmc.engine.recorded import replayed
from sgmcmc.sampling import resident

SHORT = ["trainer.max_steps=100", "sampler.samples=8"]
TABLE = ["data=csv", "data.path=houses.csv", "data.target=price", "sampler.chains=2", *SHORT]
JOBS = {
    "auto-regression": TABLE,
    "auto-mlp": [*TABLE, "model=mlp", "model.hidden=[4]"],
    "hmc": [*TABLE, "sampler=hmc"],
    "swag": [*TABLE, "sampler=swag", "sampler.chains=1", "sampler.kernel.rank=3"],
    "psgld": [*TABLE, "sampler=psgld"],
}
warnings.simplefilter("ignore")
replayed.LONGEST, resident.BLOCK_SECONDS = 1, 0
end_step = Chain.end_step


def stopped(step, work, *arguments):
    def signalling(chain, **options):
        if chain.step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        end_step(chain, **options)

    Chain.end_step = signalling
    with suppress(SystemExit):
        work(*arguments)
    Chain.end_step = end_step


def record(run):
    """What the release predicts from the run as it is, and the draws with which it finishes it."""
    shutil.copytree(run, "copy")
    own, expected = "own-module" in run, {}
    if Posterior.load(run).num_draws and own:
        prediction = Posterior.load(run).predict(own_module.Classifier(), own_module.INPUTS[:3], Categorical())
        expected["probabilities"] = prediction.probabilities.tolist()
    elif Posterior.load(run).num_draws:
        predict([run, "new.csv", "--out", f"{run}/predicted.csv"])
    own_module.fit("copy", "copy/resume.ckpt") if own else train(["resume=copy"])
    finished = Posterior.load("copy")
    expected |= {
        "steps": finished.steps[0].tolist(),
        "means": {n: finished.draws(n).mean().item() for n in finished.names},
    }
    Path(run, "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("copy")


random.seed(0)
rows = [(round(random.uniform(30, 200)), ["north", "south", "Süd-Ost"][k % 3], k % 3) for k in range(40)]
lines = [f"{area},{zone},{3 * area + 40 * k + random.gauss(0, 20):.0f}\n" for area, zone, k in rows]
Path("houses.csv").write_text("area,zone,price\n" + "".join(lines), encoding="utf-8")
Path("new.csv").write_text("area,zone\n50,north\n120,Süd-Ost\n180,south\n", encoding="utf-8")

train([*TABLE, "hydra.run.dir=table"])
record("table")
for name, job in JOBS.items():
    for phase, step in {"warm-up": 10, "sampling": 96 if name == "swag" else 60}.items():
        stopped(step, train, [*job, f"hydra.run.dir={name}-{phase}"])
        record(f"{name}-{phase}")
for phase, step in {"warm-up": 4, "sampling": 24}.items():
    stopped(step, own_module.fit, f"own-module-{phase}")
    record(f"own-module-{phase}")
# Its first run is finished, its second is not, and its third has not started.
stopped(60, train, ["-m", *TABLE, "sampler=sghmc", "seed=0,1,2", "hydra.sweep.dir=sweep"])
train(["resume=sweep/linear_regression_sghmc_seed=0"])
stopped(60, train, ["resume=sweep"])
predict(["sweep", "new.csv", "--out", "sweep/predicted.csv"])

for path in [
    path for pattern in ("events.*", "hparams.yaml", "multirun.yaml", ".lock") for path in Path().rglob(pattern)
]:
    path.unlink()
for path in Path().rglob("config.yaml"):
    path.write_text(path.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""), encoding="utf-8")
