"""A run folder as a report sees it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sgmcmc.errors import StoreError
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.report.text import number
from sgmcmc.runs import files

Loader = Callable[[Path], tuple[Any, Any]]  # A run's model and data, built from its config.

PASSED = "no problem found"


def runs_under(folder: Path) -> list[Path]:
    """Every run at any depth, those that were refused or never finished included."""
    runs, seen = [], set()
    for parent, children, _ in os.walk(folder, followlinks=True):
        children[:] = [] if Path(parent).resolve() in seen else sorted(children)  # Links may lead in a circle.
        seen.add(Path(parent).resolve())
        if any(Path(parent, name).exists() for name in (files.SUMMARY, files.MANIFEST)):
            runs.append(Path(parent))
            children.clear()
    if not runs:
        raise StoreError(f"There is no run in {folder}." if folder.is_dir() else f"There is no folder {folder}.")
    return runs


@dataclass(eq=False)
class StoredRun:
    directory: Path
    load: Loader

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty for a run that was refused, or made in Python."""
        with suppress(StoreError):
            return files.read_config(self.directory)
        return {}

    @cached_property
    def manifest(self) -> dict[str, Any]:
        with suppress(StoreError):
            return files.read_json(self.directory / files.MANIFEST)
        return {}

    @cached_property
    def summary(self) -> dict[str, Any]:
        try:
            if not self.config and (self.directory / files.CONFIG).exists():
                files.read_config(self.directory)  # It is damaged, and this says how.
            return {"status": "unreadable"} | files.read_json(self.directory / files.SUMMARY)
        except (StoreError, TypeError) as error:
            return {"status": "unreadable", "warnings": [str(error)]}

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior.load(self.directory)

    @property
    def schema(self) -> dict[str, Any]:
        return self.config.get("schema") or {}

    @property
    def target(self) -> dict[str, Any]:
        return self.manifest.get("target", {})

    @property
    def finished(self) -> bool:
        return self.summary["status"] == "complete"

    @property
    def verdict(self) -> str:
        return self.summary.get("verdict", self.summary["status"])

    @property
    def reason(self) -> str:
        """Why the verdict is what it is."""
        reasons = [*self.summary.get("warnings", []), *self.summary.get("advice", [])]
        if self.summary["status"] in ("interrupted", "running", "stopped"):
            done, planned = self.summary.get("steps", 0), self.manifest.get("steps", "its")
            reasons.append(f"It has taken {done} of {planned} steps, and counts only once it has finished.")
        if not reasons and (r_hat := self.summary.get("diagnostics", {}).get("r_hat")):
            reasons.append(f"R-hat is {number(r_hat)}.")
        return " ".join(reasons)

    @property
    def data_settings(self) -> dict[str, Any]:
        return {key: value for key, value in (self.config.get("data") or {}).items() if key != "batch_size"}

    @property
    def file_name(self) -> str:
        return Path(str(self.data_settings.get("path", ""))).name

    @property
    def label(self) -> str:
        names = self.config.get("names")
        return (names["variant"] or names["sampler"]).rpartition("/")[2] if names else self.directory.name

    def curve(self, tag: str) -> tuple[np.ndarray, np.ndarray]:
        """A logged scalar's steps and values. Where a resumed run logged a step twice, the later counts."""
        logged = self._events.Scalars(tag) if tag in self.tags else []
        points = sorted({event.step: event.value for event in logged}.items())
        return np.array([step for step, _ in points]), np.array([value for _, value in points])

    @property
    def tags(self) -> list[str]:
        return self._events.Tags()["scalars"]

    @cached_property
    def _events(self) -> EventAccumulator:
        return EventAccumulator(str(self.directory), {"scalars": 0}, purge_orphaned_data=False).Reload()
