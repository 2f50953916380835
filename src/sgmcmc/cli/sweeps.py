"""Sweeps: the record that resumes them, their runs' failures, and the closing table."""

import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from sgmcmc.cli import trust as trusting
from sgmcmc.cli.arguments import quoted
from sgmcmc.cli.messages import short_errors
from sgmcmc.errors import SettingError, SgmcmcError, StoreError
from sgmcmc.runs import files


class Conflict(SettingError):
    """A sweep's command does not fit a run that is in its folder already."""


@dataclass
class Sweep:
    """`directory` stays None if the command turns out to be a single run."""

    arguments: list[str]
    directory: Path | None = None
    earlier: bytes | None = None  # The record that this command replaced.

    def restore_record(self) -> None:
        if self.directory and self.earlier:
            files.write_text(self.directory / files.SWEEP, self.earlier.decode())

    def finish(self, complete: bool) -> None:
        if not self.directory:
            return
        from sgmcmc.report.text import METRIC_NAMES, plain_console, table

        runs = sorted(path.parent for path in self.directory.glob(f"*/{files.SUMMARY}"))
        summaries = [summary_of(run) for run in runs]
        keys = ["val/nll", *(f"test/{name}" for name in METRIC_NAMES)]
        keys = [key for key in keys if any(key in summary.get("metrics", {}) for summary in summaries)]
        rows = [
            [
                run.name,
                summary.get("verdict", summary["status"]),
                *(summary.get("metrics", {}).get(key) for key in keys),
                summary.get("gradients"),
                summary.get("seconds", {}).get("total"),
            ]
            for run, summary in zip(runs, summaries, strict=True)
        ]
        console = plain_console()
        console.print(f"\nSweep {self.directory}", table(["run", "verdict", *keys, "gradients", "seconds"], rows))
        configs = (files.read_config(run) for run in runs if complete and (run / files.CONFIG).exists())
        if figure := next(configs, {}).get("figure"):
            from sgmcmc.cli.rebuilding import Rebuilder
            from sgmcmc.report.figures import reproduce

            reproduce(figure, self.directory, console, Rebuilder(trust=False))


_current = Sweep([])


def begin(arguments: list[str]) -> Sweep:
    _current.arguments, _current.directory, _current.earlier = arguments, None, None
    return _current


class Recorder(Callback):
    """Only Hydra knows whether a command is a sweep, and into which folder."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _current.directory = Path(config.hydra.sweep.dir)
        arguments = [a for a in _current.arguments if not a.startswith("hydra.sweep.dir=")]
        record = _current.directory / files.SWEEP
        _current.earlier = record.read_bytes() if record.is_file() else None
        with short_errors():  # Hydra would turn an exception into a warning, and go on.
            if (_current.directory / files.MANIFEST).exists():
                raise StoreError(f"{_current.directory} already holds a run. Choose another folder for the sweep.")
            files.write_json(record, {"arguments": arguments})


def stored_arguments(directory: Path) -> list[str]:
    record = files.read_json(directory / files.SWEEP)
    arguments = record.get("arguments") if isinstance(record, dict) else None
    if not isinstance(arguments, list) or not all(isinstance(argument, str) for argument in arguments):
        raise StoreError(f"{directory / files.SWEEP} is damaged: it holds no list of arguments.")
    return arguments


def arguments_to_resume(directory: Path, overrides: list[str], trust: bool) -> list[str]:
    def setting(argument: str) -> str:
        return re.sub(r"max_(epochs|steps)", "length", argument.partition("=")[0])

    kept = [argument for argument in stored_arguments(directory) if setting(argument) not in map(setting, overrides)]
    if not trust and (foreign := trusting.in_command(kept)):
        raise StoreError(
            f"This sweep's command asks for more than this package's own configs and settings ({foreign}). "
            "If you trust it, add trust=true."
        )
    return [*kept, *overrides, f"hydra.sweep.dir={quoted(str(directory))}"]


def summary_of(run: Path) -> dict[str, Any]:
    """A run whose summary is lost or damaged counts as unfinished, and resuming writes it anew."""
    with suppress(StoreError):
        if isinstance(summary := files.read_json(run / files.SUMMARY), dict) and "status" in summary:
            return summary
    return {"status": "unknown"}


def note_failure(run: Path, error: Exception) -> SgmcmcError:
    """Say why a job failed, and keep that in its folder. The traceback of an unforeseen error goes into a file."""
    foreseen = isinstance(error, SgmcmcError)
    fault = error if isinstance(error, SgmcmcError) else SgmcmcError(f"{gist(error)} (see {run / 'error.txt'})")
    print(f"Error: {fault}", file=sys.stderr, flush=True)
    with suppress(StoreError):
        if not foreseen:
            files.write_text(run / "error.txt", "".join(traceback.format_exception(error)))
        if not (run / files.SUMMARY).exists():
            status = "refused" if foreseen else "failed"
            files.write_json(run / files.SUMMARY, {"status": status, "warnings": [str(fault)]})
    return fault


def gist(error: Exception) -> str:
    """One line of an error. A launcher's may hold a job's whole log."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
