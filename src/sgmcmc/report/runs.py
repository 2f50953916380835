"""A run folder as a report sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sgmcmc.posterior.posterior import Posterior
from sgmcmc.runs import files

Loader = Callable[[Path], tuple[Any, Any]]  # A run's model and data, built from its config.
Drawing = tuple[Figure, list[dict[str, Any]]]  # A picture, and its numbers as the rows of a table.


@dataclass
class StoredRun:
    directory: Path
    load: Loader

    @cached_property
    def config(self) -> dict[str, Any]:
        return files.read_config(self.directory)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return files.read_json(self.directory / files.SUMMARY)

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior.load(self.directory)

    @cached_property
    def data(self) -> str:
        """What tells one training set from another: its checksum, or else its settings."""
        checksum = files.read_json(self.directory / "samples" / "manifest.json")["target"]["data"]
        return checksum or repr(self.data_settings)

    @property
    def data_settings(self) -> dict[str, Any]:
        return {key: value for key, value in (self.config.get("data") or {}).items() if key != "batch_size"}

    @property
    def label(self) -> str:
        names = self.config["names"]
        return (names["variant"] or names["sampler"]).rpartition("/")[2]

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


def canvas(
    rows: int = 1, columns: int = 1, width: float = 4.4, height: float = 3.6, **options: Any
) -> tuple[Figure, Any]:
    """A figure that needs no display, and its axes."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)
