"""Runs jobs on a Slurm cluster, and checks that each gives the samples of an unbroken run without Slurm.

    python scripts/check_slurm.py FOLDER [CHECK ...] [--partition P] [--preempting-partition Q]

FOLDER must be new, and shared with the nodes. No job takes more than two CPUs. With a partition whose jobs preempt
those of the first, the preemption is Slurm's own; without one it is `scontrol requeue`.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from shared import TRAIN

from sgmcmc import Posterior
from sgmcmc.cli.train import train

JOB = ["sampler=sghmc", "sampler.chains=1", "trainer.max_steps=400", "data.batch_size=10", "sampler.verbose=false"]
SLOW = "+trainer.callbacks=[{_target_:slow.UntilRequeued}]"
DDP = ["trainer=ddp", "trainer.accelerator=cpu"]
SLURM = ["-m", "launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.timeout_min=20"]
SLOW_CALLBACK = """
import os, time, pytorch_lightning as pl

class UntilRequeued(pl.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step > 100 and "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            open(trainer.default_root_dir + "/job", "w").write(os.environ["SLURM_JOB_ID"])
            time.sleep(1 if trainer.world_size == 1 else 0.5)
"""


def slurm(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 900
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited in vain for {what}.")
        time.sleep(1)


def assert_unbroken(run: Path, seed: int = 0) -> None:
    if not Path(alone := f"alone-{seed}").exists():
        train([*JOB, SLOW, f"seed={seed}", f"hydra.run.dir={alone}"])
    assert json.loads((run / "summary.json").read_text())["status"] == "complete"
    assert (run / "config.yaml").exists() and any(run.glob("events.*"))
    torch.testing.assert_close(Posterior.load(run).draws("x"), Posterior.load(alone).draws("x"), rtol=1e-6, atol=1e-8)


def requeued(run: Path, interrupt: Callable[[str], object]) -> None:
    """Interrupt a slow job, see that it has saved its place, and let it start again at once."""
    wait_for(lambda: (run / "job").exists() and (run / "job").read_text(), f"{run} to start")
    job = (run / "job").read_text()
    interrupt(job)
    wait_for(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job), f"job {job} to be requeued")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "interrupted" and 100 < summary["steps"] < 400, summary
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: job not in slurm("squeue", "--noheader", "--format=%A").split(), f"job {job} to end")
    assert_unbroken(run)


def launched(name: str, interrupt: Callable[[str], object], *overrides: str) -> None:
    with subprocess.Popen([*TRAIN, *SLURM, *JOB, SLOW, *overrides, f"hydra.sweep.dir={name}"]) as command:
        try:
            requeued(Path(name, "linear_regression_sghmc"), interrupt)
            assert command.wait(300) == 0
        finally:
            command.kill()


def preempt(job: str) -> None:
    if options.preempting_partition:
        node = slurm("squeue", "--noheader", "--format=%N", f"--jobs={job}")
        slurm("srun", f"--partition={options.preempting_partition}", f"--nodelist={node}", "--exclusive", "true")
    else:
        slurm("scontrol", "requeue", job)


def sweep() -> None:
    """Two runs finish and two diverge. The sweep is then resumed without trust, for the two that can."""
    command = [*TRAIN, *SLURM, *JOB, "seed=0,1", "sampler.kernel.lr=0.005,100", "hydra.sweep.dir=sweep"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "diverged" in done.stdout and "Traceback" not in done.stderr, done.stderr
    subprocess.run([*TRAIN, "resume=sweep", "sampler.kernel.lr=choice(0.005)"], check=True)
    for seed in (0, 1):
        (run,) = (path for path in Path("sweep").glob("*lr=0.005*") if f"seed={seed}" in path.name)
        assert Posterior.load(run).finished


def preemption() -> None:
    launched("preemption", preempt)


def time_out() -> None:
    launched("time-out", lambda job: None, "hydra.launcher.timeout_min=3", "hydra.launcher.signal_delay_s=60")


def ddp() -> None:
    """Two tasks, preempted on the way."""
    launched("ddp", preempt, *DDP)


def own_batch_script() -> None:
    """Lightning requeues a job on SIGUSR1."""
    script = shlex.join(["srun", *TRAIN, *JOB, SLOW, "hydra.run.dir=script"])
    slurm("sbatch", "--ntasks=1", "--time=20", "--requeue", f"--wrap={script}")
    requeued(Path("script"), lambda job: slurm("scancel", "--signal=USR1", job))


def independent_tasks() -> None:
    script = f"{shlex.join([*TRAIN, *JOB, SLOW])} seed=$SLURM_PROCID hydra.run.dir=task-$SLURM_PROCID"
    slurm("srun", "--ntasks=2", "--time=20", "sh", "-c", f"SLURM_RESTART_COUNT=0 {script}")
    for seed in (0, 1):
        assert_unbroken(Path(f"task-{seed}"), seed)


def ddp_without_srun() -> None:
    script = shlex.join([*TRAIN, *JOB, *DDP, "hydra.run.dir=no-srun"])
    slurm("sbatch", "--wait", "--ntasks-per-node=2", "--time=20", f"--wrap={script}")
    assert_unbroken(Path("no-srun"))


CHECKS = {
    check.__name__: check
    for check in (sweep, preemption, time_out, ddp, own_batch_script, independent_tasks, ddp_without_srun)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", metavar="check", help=f"of {', '.join(CHECKS)}; all by default")
    parser.add_argument("--partition")
    parser.add_argument("--preempting-partition")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}")
    if options.partition:
        os.environ |= dict.fromkeys(["SBATCH_PARTITION", "SLURM_PARTITION"], options.partition)
    options.folder.mkdir(parents=True)
    os.chdir(options.folder)
    Path("slow.py").write_text(SLOW_CALLBACK)
    for name in options.checks or CHECKS:
        CHECKS[name]()
        print(f"{name}: passed", flush=True)
