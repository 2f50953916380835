"""A finished run's row in TensorBoard's HParams tab."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import hparams

from sgmcmc.compat import is_a
from sgmcmc.report.text import METRIC_NAMES
from sgmcmc.runs.files import write_atomically

# TensorBoard reads a folder's files in the order of their names, and keeps the first row that it meets. This name
# comes before those of the module's own row and of the run's row before it was extended.
FIRST_FILE = "events.out.tfevents.0.hparams"
# The tab takes its columns from any one run, so every run names them all.
COLUMNS = [f"{split}/{name}" for split in ("val", "test") for name in METRIC_NAMES]
COLUMNS += ["diagnostics/r_hat", "diagnostics/ess"]


def log_row(logger: Any, row: dict[str, Any], metrics: dict[str, float], step: int) -> None:
    if not is_a(logger, "TensorBoardLogger"):
        logger.log_hyperparams(row)
        logger.log_metrics(metrics, step=step)
        return
    logger.hparams = dict(logger.hparams)  # A module's Hydra config takes no new keys.
    logger.log_hyperparams(row, metrics, step=step)
    if not Path(logger.log_dir).is_dir():  # It is in a remote store.
        return
    with tempfile.TemporaryDirectory() as folder:
        writer = FileWriter(folder)
        for summary in hparams(dict(_flat(logger.hparams)), dict.fromkeys([*COLUMNS, *metrics], 0)):
            writer.add_summary(summary, step)
        writer.close()
        (written,) = Path(folder).iterdir()
        write_atomically(Path(logger.log_dir, FIRST_FILE), lambda partial: shutil.copyfile(written, partial))


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value if isinstance(value, bool | int | float | str) else str(value)
