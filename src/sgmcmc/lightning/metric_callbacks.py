"""Lets `EarlyStopping` and `ModelCheckpoint` watch the posterior average, which has no value until the first draw."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from sgmcmc.compat import is_a
from sgmcmc.functional import patched

AVERAGES = {f"val/{name}" for name in ("nll", "accuracy", "brier", "ece", "rmse", "coverage")}
_HOOKS = ("on_validation_end", "on_train_epoch_end")


class MetricCallbacks:
    """A callback that monitors the average is called only when it has new draws, so `patience` counts those times."""

    def __init__(self, trainer: Any, cleanup: ExitStack) -> None:
        self._trainer, self._draws, self._updates = trainer, 0, 0
        watching = [callback for callback in trainer.callbacks if is_a(callback, "EarlyStopping", "ModelCheckpoint")]
        self._of_average = [callback for callback in watching if callback.monitor in AVERAGES]
        self._stoppers = [callback for callback in watching if is_a(callback, "EarlyStopping")]
        self._published: set[str] = set()
        for callback in self._of_average:
            gates = {hook: self._gated(getattr(callback, hook), callback.monitor) for hook in _HOOKS}
            cleanup.enter_context(patched(callback, **gates))

    def publish(self, values: dict[str, float], draws: int) -> None:
        """Every rank calls this after a validation, and the first has the values."""
        if self._of_average and self._trainer.world_size > 1:
            values = self._trainer.strategy.broadcast(values)
        self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        self._updates += "val/nll" in values and (draws > self._draws or not draws)  # An optimiser has no draws.
        self._draws, self._published = draws, {name.replace("/last", "") for name in values}

    def stop_reason(self) -> str:
        """What to add to the news that the Trainer has stopped."""
        for stopper in self._stoppers:
            if stopper.stopping_reason.name != "NOT_STOPPED":
                if stopper.monitor in AVERAGES & self._published:
                    return f" EarlyStopping saw no more gain in the posterior average's {stopper.monitor}."
                return (
                    f" EarlyStopping watched {stopper.monitor}, which is of one noisy sample and is not meant to keep "
                    "falling. Let it watch the posterior average, with monitor='val/nll', or remove it."
                )
        return ""

    def _gated(self, hook: Callable[..., None], monitor: str) -> Callable[..., None]:
        seen = 0

        def gated(*arguments: Any) -> None:
            nonlocal seen
            is_the_modules = self._published and monitor not in self._published  # It may log that name itself.
            if self._updates > seen or is_the_modules:
                seen = self._updates
                hook(*arguments)

        return gated
