"""Clusters' environments, full disks and failing jobs."""

import errno
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import summary
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning.utilities import rank_zero_only
from tensorboard.summary.writer.record_writer import RecordWriter

from sgmcmc.cli import train as entry
from sgmcmc.cli.train import train

JOB = ["sampler=sgld", "trainer.max_steps=30", "sampler.chains=2", "hydra.run.dir=run"]
SWEEP = ["-m", *JOB[:-1], "hydra.sweep.dir=sweep"]


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        train(list(arguments))
    return stop.value.code


def test_an_independent_srun_task_is_a_whole_run(monkeypatch):
    for name, value in {"JOB_ID": 1, "PROCID": 1, "NTASKS": 2, "STEP_NUM_TASKS": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # As Lightning reads it on import.
    train(JOB)
    assert any(Path("run").glob("events.*")) and Path("run/hparams.yaml").exists()
    train(["resume=run", "trainer.max_steps=40"])
    assert summary()["steps"] == 40


def test_a_requeued_batch_script_goes_on_with_its_run(monkeypatch, capsys):
    train(JOB)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(JOB)
    assert "Finished already" in capsys.readouterr().out and "temperature" in refusal(*JOB, "sampler.temperature=2")


@pytest.mark.parametrize("option", ["trainer.accumulate_grad_batches=2", "trainer.precision=bf16-mixed"])
def test_a_models_usual_chains_give_way_to_the_trainers_options(option):
    train(["sampler=sgld", "trainer.max_steps=10", "data.batch_size=5", option, "hydra.run.dir=run"])
    assert summary()["chains"] == 1


def test_nodes_that_nobody_starts_are_not_waited_for():
    assert "srun or torchrun" in refusal(
        "sampler=sgld", "trainer=ddp", "trainer.accelerator=cpu", "trainer.num_nodes=2"
    )


def test_a_disk_that_fills_under_tensorboard_gets_a_message_and_the_run_resumes(monkeypatch, capfd):
    write, records = RecordWriter.write, []

    def filling(writer, data):
        records.append(data)
        if len(records) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(writer, data)

    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write", filling)
        assert "No space left on device" in refusal(*JOB) and "Traceback" not in capfd.readouterr().err
    train(["resume=run"])
    assert summary()["status"] == "complete"


@pytest.mark.parametrize("command", [JOB, SWEEP])
@pytest.mark.parametrize(("code", "message"), [(errno.EROFS, "Cannot write"), (errno.EACCES, "Permission|permission")])
def test_a_folder_that_cannot_be_made_gets_a_message(command, code, message, monkeypatch):
    def refusing(path, *arguments, **options):
        raise OSError(code, "Permission denied" if code == errno.EACCES else "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", refusing)
    with pytest.raises(SystemExit, match=message):
        train(command)


def test_an_error_in_a_users_code_fails_one_job_of_a_sweep_and_keeps_its_traceback():
    Path("faulty.py").write_text("def model(schema):\n    return 1 / 0\n")
    message = refusal(*SWEEP, "model._target_=faulty.model,sgmcmc.linear_model")
    failed, good = sorted(Path("sweep").glob("*/"))
    assert "ZeroDivisionError" in message and "return 1 / 0" in (failed / "error.txt").read_text()
    assert [summary(failed)["status"], summary(good)["status"]] == ["failed", "complete"]


def test_a_search_is_told_that_a_diverged_run_is_the_worst(monkeypatch):
    returned, job, get = [], entry.job, HydraConfig.get

    def searching():
        settings = {name: get()[name] for name in ("runtime", "mode", "overrides")}
        return SimpleNamespace(**settings, sweeper=SimpleNamespace(_target_="optuna.Sweeper"))

    monkeypatch.setattr(entry, "HydraConfig", SimpleNamespace(get=searching))
    monkeypatch.setattr(entry, "job", lambda config: returned.append(job(config)))
    train([*SWEEP, "sampler.kernel.lr=1e6,0.01"])
    assert returned[0] == math.inf > returned[1]


def test_the_printed_command_resumes_a_sweep_that_needs_trust(monkeypatch):
    commands = []
    monkeypatch.setattr("sgmcmc.cli.running.run", lambda *arguments: commands.append(arguments[-1]) or {})
    train([*SWEEP, "hydra.job.name=mine"])
    train(commands[0].split()[2:])
    assert commands[0].endswith("trust=true") and len(commands) == 2


def test_commands_of_one_second_get_folders_of_their_own(monkeypatch):
    folders = []
    monkeypatch.setattr("sgmcmc.cli.running.run", lambda config, folder, *rest: folders.append(folder) or {})
    for _ in range(3):
        train([])
    assert len(set(folders)) == 3
