"""Hooks that see the gradients between backward and the step. They may read them, and must not change them."""

from typing import Any

from torch import nn

from sgmcmc.compat import is_a, overrides
from sgmcmc.errors import SettingError

_HOOKS = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "optimizer_step",
    "on_train_batch_end",
)
_HARMLESS = ("Sampler", "ProgressBar", "Checkpoint", "Timer")  # They have such hooks, and read no gradient.


def may_read_gradients(trainer: Any, module: Any) -> bool:
    owners = [module, *(callback for callback in trainer.callbacks if not is_a(callback, *_HARMLESS))]
    return any(
        overrides(owner, hook, "Callback", "LightningModule", "ModelHooks") for owner in owners for hook in _HOOKS
    )


class EditGuard:
    """Compares the gradients' version counters before and after the hooks, in the first step only."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._before: list[int] = []

    def remember(self) -> None:
        self._before = self._versions()

    def check(self) -> None:
        if self._before != self._versions():
            raise SettingError(
                "A hook clips or edits the gradients after backward (on_after_backward or "
                "on_before_optimizer_step), which changes the target. Remove it."
            )
        self._parameters, self._before = [], []

    def _versions(self) -> list[int]:
        return [parameter.grad._version for parameter in self._parameters if parameter.grad is not None]
