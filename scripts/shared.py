"""What the scripts share: running train.py, and a Trainer that writes and shows nothing."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytorch_lightning as pl

ROOT = Path(__file__).resolve().parents[1]
TRAIN = [sys.executable, str(ROOT / "train.py")]


def run_train(run, *overrides):
    """The run's summary, and the seconds from prompt to prompt."""
    started = time.perf_counter()
    subprocess.run([*TRAIN, *overrides, f"hydra.run.dir={run}"], check=True, stdout=subprocess.DEVNULL)
    return json.loads(Path(run, "summary.json").read_text()), time.perf_counter() - started


def quiet_trainer(steps, *callbacks):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(max_steps=steps, accelerator="cpu", callbacks=list(callbacks), **off)
