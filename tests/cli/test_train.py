import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, assert_same_draws, real_data, summary
from scipy import special
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from sgmcmc import Posterior
from sgmcmc.cli.train import CONFIGS, train
from sgmcmc.data.generated import Line

SHORT = ["trainer.max_steps=60", "sampler.chains=2"]
SAMPLERS = sorted(path.stem for path in (CONFIGS / "sampler").glob("*.yaml"))
MODELS = sorted(path.stem for path in (CONFIGS / "model").glob("*.yaml"))


def run(*arguments, directory="run"):
    train([*arguments, f"hydra.run.dir={directory}"])
    return summary(directory)


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        train(list(arguments))
    assert isinstance(stop.value.code, str) and len(stop.value.code) < 600 and "Traceback" not in stop.value.code
    return stop.value.code


def exact_line():
    data = Line().load()["train"]
    design, y = np.column_stack([np.ones(30), data.inputs]), data.targets.numpy()
    means, (squares,), *_ = np.linalg.lstsq(design, y)
    sds = np.sqrt(squares / 25 * np.linalg.inv(design.T @ design).diagonal())
    sigma = (squares / 2) ** 0.5 * special.gamma(13) / special.gamma(13.5)
    return {
        "intercept": (means[0], sds[0]),
        "x": (means[1], sds[1]),
        "sigma": (sigma, (squares / 25 - sigma**2) ** 0.5),
    }


def is_exact(found):
    return all(
        abs(found[name]["mean"] - mean) < 0.15 * sd and abs(found[name]["sd"] / sd - 1) < 0.1
        for name, (mean, sd) in exact_line().items()
    )


@pytest.mark.parametrize(
    "arguments",
    [[], ["sampler=sgld"], ["sampler=sghmc"], ["sampler=metropolis"], ["sampler=hmc", "trainer.max_steps=500"]],
    ids=str,
)
def test_the_default_job_finds_the_exact_posterior(arguments, capsys):
    result = run(*arguments)
    assert is_exact(result["parameters"]), result["parameters"]
    assert (result["status"], result["samples"], result["warnings"]) == ("complete", 3200, [])
    assert "posterior average" in capsys.readouterr().out


def test_a_drifting_chain_is_told_to_run_longer_and_not_to_lower_its_step():
    (warning,) = run("sampler=sghmc", "sampler.chains=1", "trainer.max_steps=300")["warnings"]
    assert "still drifting" in warning


def test_a_run_at_the_tutorials_accidental_temperature_does_not():
    assert not is_exact(run("sampler=sgld", "sampler.temperature=0.5", "trainer.max_steps=1500")["parameters"])


# Every model and every sampler, and all pairs of the cheap ones.
PAIRS = [(model, "csgld") for model in MODELS] + [
    (model, s) for model in ("linear_regression", "mnist_bnn") for s in SAMPLERS
]


@pytest.mark.parametrize(("model", "sampler"), sorted(set(PAIRS)))
def test_models_and_samplers_go_together(model, sampler, small_data):
    arguments = [f"model={model}", f"sampler={sampler}"]
    arguments += (
        ["trainer.max_steps=8", "sampler.samples=1"]
        if model == "cifar_resnet18"
        else ["trainer.max_steps=50", "sampler.samples=2"]
    )
    if model in ("mnist_bnn", "pmf"):
        arguments.append("tuned.lr={sgd:0.01,sgld:0.01,psgld:0.01,sghmc:0.001,sgd_momentum:0.001}")  # For so few data.
    if (model, sampler) == ("mnist_bnn", "metropolis"):
        assert "Metropolis cannot explore 79,510" in refusal(*arguments)
    elif (model, sampler) == ("linear_regression", "dropout"):
        assert "needs a network with dropout" in refusal(*arguments)
    else:
        assert run(*arguments)["status"] == "complete"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sampler=sgld sampler.kernel.rl=1", "Did you mean sampler.kernel.lr?"),
        ("max_epochs=1", "Did you mean trainer.max_epochs?"),
        ("sampler=sgld sampler.kernel.momentum=0.5", "has no setting sampler.kernel.momentum"),
        ("sampler=cslgd", "csgld"),
        ("sampler=sgld sampler.kernel.lr=-1", "sampler.kernel: lr must be above 0"),
        ("sampler=sgld +sampler.kernel.speed=1", "speed"),
        ("+sampler.tempreature=1", "tempreature"),
        ("sampler.burn_in=1000", "a fraction of the run"),
        ("sampler=sgd sampler.temperature=1", "optimiser"),
        ("data.batch_size=0", "batch_size must be a whole number"),
        ("trainer.max_steps=1.5", "trainer.max_steps must be a whole number"),
        ("trainer.max_steps=100 sampler.samples=100", "does not fit"),
        ("data.path=houses.csv", "add data=csv"),
        ("experiment=compare sampler=ensemble lr_factor=1 budget=3", "budget, which a method's chains share"),
        ("trainer.precision=bf17", "bf17"),
        ("seed=-1", "seed"),
        ("seed=0,1", "multirun"),
        ("model=mnist_bnn data=cifar10", "needs 28 × 28 images"),
        ("init_from=absent.pt", "absent.pt"),
        ("data=null", "'~data' removes"),
        ("~seed", "needs seed"),
        ("model._target_=absent.Model", "No module named 'absent'"),
        ("resume=absent", "absent is not a run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_run(arguments, message):
    assert message in refusal(*arguments.split())
    assert not list(Path().rglob("config.yaml"))


def test_divergence_is_a_non_zero_exit_that_names_the_cure():
    assert "lower lr from 100" in refusal("sampler=sgld", "sampler.kernel.lr=100", "hydra.run.dir=run")
    assert summary()["status"] == "diverged"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--help", 0, "csgld"),
        ("sede=1", 1, "Did you mean seed?"),
        ("sampler.kernel.lr=-1", 1, "sampler.kernel: lr must be above 0"),
        ("sampler=csgld sampler.schedule.cycles=0", 1, "sampler.schedule: cycles must be"),
    ],
)
def test_help_and_a_mistyped_setting_need_no_torch(arguments, status, message):
    code = "import sys; sys.modules['torch'] = None; from sgmcmc.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "train", *arguments.split()], capture_output=True, text=True)
    assert done.returncode == status and message in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_lr_factor_scales_each_samplers_own_step_and_auto_runs_once():
    train(["-m", "sampler=sgld,auto", "lr_factor=1,0.3", "trainer.max_steps=50", "hydra.sweep.dir=sweep"])
    configs = [yaml.safe_load(path.read_text()) for path in sorted(Path("sweep").glob("*/config.yaml"))]
    assert [config["sampler"]["kernel"]["lr"] for config in configs] == [None, 0.006, 0.02]
    assert len([path for path in Path("sweep").iterdir() if path.is_dir()]) == 3
    with pytest.raises(SystemExit, match="nothing to multiply"):
        train(["lr_factor=0.3", "hydra.run.dir=single"])


def test_either_length_and_the_papers_symbols_and_a_prior_can_be_typed():
    assert run("trainer.max_epochs=20", "data.batch_size=10", "sampler=sgld", directory="a")["steps"] == 60
    run(*SHORT, "sampler=sghmc", "sampler.kernel.epsilon=0.01", "sampler.kernel.friction=10", directory="b")
    run(*SHORT, "sampler=sghmc", "sampler.kernel.lr=0.003", "sampler.kernel.momentum=0.9", directory="c")
    assert_same_draws(Posterior.load("b"), Posterior.load("c"), rtol=1e-8, atol=1e-10)
    run(*SHORT, "sampler=sgld", "model.prior=gaussian", "model.prior.std=0.5", directory="d")
    assert "std=0.5" in Posterior.load("d").target["prior"]


def test_names_of_files_and_columns_need_no_quotes_of_hydras():
    rows = "".join(f"{k},{k * k % 7},{k % 5},{2 * k + k % 3}\n" for k in range(30))
    Path("o'b (1).csv").write_text("x,Größe,Höhe,Price (EUR)\n" + rows, encoding="utf-8")
    table = ["data=csv", "data.path=o'b (1).csv", "data.target=Price (EUR)", "data.ignore=[Größe,'Höhe']"]
    assert list(run(*table, "sampler=sgld", *SHORT, directory="März")["parameters"]) == ["intercept", "x", "sigma"]


def test_a_swept_list_gives_a_short_name_and_an_earlier_releases_folder_is_kept():
    job = ["-m", "model=mlp", "sampler=sgd", "model.hidden=[3],[3,2]", "trainer.max_steps=3", "hydra.sweep.dir=sweep"]
    train(job)
    assert sorted(path.name for path in Path("sweep").glob("*/")) == ["mlp_sgd_hidden=3", "mlp_sgd_hidden=3+2"]
    Path("sweep/mlp_sgd_hidden=3").rename(f"sweep/mlp_sgd_hidden=-3--{zlib.crc32(b'mlp_sgd_hidden=[3]'):08x}")
    train(["resume=sweep"])
    assert not Path("sweep/mlp_sgd_hidden=3").exists()


def test_a_sweep_names_its_runs_and_logs_alike(capsys):
    train(["-m", "sampler=sgd,csgld", "seed=0,1", *SHORT, "hydra.sweep.dir=sweep"])
    runs = sorted(path for path in Path("sweep").iterdir() if path.is_dir())
    assert [path.name for path in runs] == [f"linear_regression_{s}_seed={k}" for s in ("csgld", "sgd") for k in (0, 1)]
    table = capsys.readouterr().out.rpartition("Sweep")[2]
    assert all(path.name in table for path in runs)
    keys = set()
    for path in runs:
        events = EventAccumulator(str(path)).Reload()
        tags = [
            "sampler/lr",
            "sampler/temperature",
            "train/loss",
            "train/nll",
            "val/rmse",
            "val/last/nll",
            "weights/network.bias",
        ]
        assert set(tags) <= set(events.Tags()["scalars"])
        assert [event.step for event in events.Scalars("test/nll")] == [60]
        row = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
        keys.add(frozenset((key, value.WhichOneof("kind")) for key, value in row.session_start_info.hparams.items()))
    assert len(keys) == 1
    pooled = Posterior.load(*runs[:2])  # The same data, with different noise.
    assert len(pooled.draws("x").unique(dim=0)) == 4


def test_swept_samplers_take_keys_that_the_default_one_lacks():
    train(["-m", "sampler=csgld,csghmc", "sampler.schedule.cycles=3", *SHORT, "hydra.sweep.dir=sweep"])
    assert [run.column("draw/cycle").max() for run in Posterior.load("sweep").runs] == [2, 2]


def test_the_entry_point_returns_the_validation_nll(monkeypatch):
    from sgmcmc.cli import train as entry

    returned, job = [], entry.job
    monkeypatch.setattr(entry, "job", lambda config: returned.append(job(config)))
    assert run("sampler=sgld", *SHORT)["metrics"]["val/nll"] == returned[0]


def test_a_sweep_goes_on_past_a_failure_and_resumes_the_rest(capsys):
    assert "Not every run" in refusal(
        "-m", "sampler=sgld", "sampler.kernel.lr=100,0.01", *SHORT, "hydra.sweep.dir=sweep"
    )
    good = Path("sweep/linear_regression_sgld_lr=0.01")
    before = (good / "summary.json").read_text()
    assert json.loads(before)["status"] == "complete" and "diverged" in capsys.readouterr().out
    train(["resume=sweep", "sampler.kernel.lr=0.01,0.02"])
    assert (good / "summary.json").read_text() == before and summary(good.with_name(good.name[:-1] + "2"))[
        "steps"
    ] == 60
    train(["resume=sweep", "trainer.max_epochs=90"])
    assert summary(good)["steps"] == 90
    assert "temperature" in refusal("resume=sweep", "sampler.temperature=2")


def test_a_run_is_extended_but_never_overwritten_or_redirected():
    run("sampler=sgld", *SHORT)
    before = Path("run/config.yaml").read_text()
    assert "already holds a run" in refusal("sampler=sgld", "hydra.run.dir=run")
    for override in ("sampler.temperature=2", "sampler=sghmc", "data.size=40", "seed=1", "model.prior=gaussian"):
        assert f"different {override.partition('=')[0]}" in refusal("resume=run", override)
    assert "cut" in refusal("resume=run", "trainer.max_steps=10")
    assert Path("run/config.yaml").read_text() == before
    train(["resume=run"])
    assert (summary()["status"], summary()["steps"]) == ("complete", 60)
    train(["resume=run", "trainer.max_steps=100"])
    assert (summary()["steps"], summary()["samples"]) == (100, 176)


@pytest.mark.parametrize(
    "target", ["os.mkdir", "sgmcmc.runs.files.os.mkdir", "sgmcmc.data.images.Path", "${oc.env:HOME}", "sgmcmc.Gaussian"]
)
def test_a_stored_config_runs_no_foreign_code_unasked(target):
    run("sampler=sgld", *SHORT)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["model"]["prior"] = {"_target_": target, "_args_": ["made"]}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert "trust=true" in refusal("resume=run") and not Path("made").exists()


def test_nor_does_a_checkpoint():
    class Payload:
        def __reduce__(self):
            return Path.mkdir, (Path("made"),)

    run("sampler=sgld", *SHORT)
    torch.save({"state_dict": Payload()}, "run/resume.ckpt")
    assert "resume.ckpt" in refusal("resume=run") and "plain weights" in refusal("init_from=run/resume.ckpt")
    assert not Path("made").exists()


def test_init_from_starts_every_chain_there_and_can_centre_the_prior():
    run("sampler=sgd", "trainer.max_steps=500", directory="trained")
    trained = Posterior.load("trained").draws("x").item()
    for index, source in enumerate(["trained", "trained/resume.ckpt"]):
        centred = ["model.prior=gaussian", "model.prior.mean=initial", "model.prior.std=0.01", "sampler.kernel.lr=1e-4"]
        run("sampler=sgld", *SHORT, f"init_from={source}", *centred, directory=str(index))
        assert (Posterior.load(str(index)).draws("x") - trained).abs().max() < 0.05 < trained


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.processes
def test_killing_and_resuming_changes_no_sample():
    subprocess.run([sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills=2"], check=True)


@real_data
def test_sghmc_learns_real_mnist():
    assert (
        run("model=mnist_bnn", "sampler=sghmc", "trainer.max_epochs=10", "sampler.samples=8")["metrics"][
            "test/accuracy"
        ]
        > 0.96
    )
