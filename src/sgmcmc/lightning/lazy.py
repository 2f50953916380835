"""Lazy layers get their weights from a first batch, before the chain counts them."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded, uncompiled
from sgmcmc.lightning import private
from sgmcmc.lightning.data.feeds import independent_copy
from sgmcmc.lightning.data.rows import Batch
from sgmcmc.lightning.own_step import OwnStep


def materialise(trainer: Any, module: Any) -> None:
    if not _lazy_names(module):
        return
    with seeded(0):
        data = next(private.batches_of(trainer, independent_copy))
    step = OwnStep(trainer, module)
    with step.without_side_effects(), uncompiled(), torch.no_grad():
        step.as_written(step.transferred(Batch(data, 1)))
    if names := _lazy_names(module):
        raise SettingError(
            f"training_step does not reach the lazy layer of {names[0]}. Call that layer once before fit."
        )


def _lazy_names(module: Any) -> list[str]:
    return [name for name, tensor in [*module.named_parameters(), *module.named_buffers()] if is_lazy(tensor)]
