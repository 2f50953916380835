"""Calling a LightningModule's steps and hooks outside a Trainer's loop."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from sgmcmc.compat import overrides

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def has_method(module: Any, name: str) -> bool:
    """Of its own, and not only torch's or Lightning's stub."""
    return hasattr(module, name) and overrides(module, name, "Module", "LightningModule", "ModelHooks", "DataHooks")


def step_of(module: Any, name: str = "training_step") -> Callable[..., Any]:
    """The step as a function of a batch and its indices, of which it is given as many as it takes."""
    count = len(inspect.signature(getattr(module, name)).parameters)
    return lambda *arguments: getattr(module, name)(*arguments[:count])


def loss_in(result: Any) -> Tensor | None:
    """Of what a training_step returns."""
    return result.get("loss") if isinstance(result, Mapping) else result


def run_start_hooks(module: Any, batch: Any) -> None:
    """For a step that needs what the module sets up before its first batch."""
    module.on_train_start()
    module.on_train_epoch_start()
    module.on_train_batch_start(batch, 0)


def ignore(*arguments: Any, **keywords: Any) -> None:
    """In place of `log`."""
