"""A module's training_step, called beside Lightning's loop: for further chains, and wherever a kernel asks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgmcmc.compat import is_a
from sgmcmc.lightning import private
from sgmcmc.lightning.batch_hooks import BatchHooks
from sgmcmc.lightning.data.rows import Batch
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.model.distributions import unvalidated
from sgmcmc.posterior.step.hooks import ignore, loss_in, step_of


class OwnStep:
    """`reading` rescales each loss, and `index` is the batch_idx of Lightning's present step."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module, self.index = trainer, module, 0
        self.reading: Reading | None = None
        self._training_step = step_of(module)
        self.hooks = BatchHooks(trainer, module)
        self._metrics = [layer for layer in module.modules() if is_a(layer, "Metric")]

    @contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """So that the module's logs, attributes, lists and metrics reflect only the steps that Lightning takes."""
        saved = [(vars(owner), dict(vars(owner))) for owner in (self.module, *self._metrics)]
        for attributes, before in saved:
            attributes.update({name: list(value) for name, value in before.items() if type(value) is list})
        for attributes, before in saved[1:]:  # A metric adds to its state in place.
            attributes.update({name: value.clone() for name, value in before.items() if isinstance(value, Tensor)})
        own, prepared = vars(self.module), self.reading.trial.prepared if self.reading else {}
        own.update({name: copy.copy(value) for name, value in prepared.items() if own.get(name) is None})
        own.update(log=ignore, log_dict=ignore)
        try:
            with unvalidated():  # A proposal may be impossible, and must be rejected and not raise.
                yield
        finally:
            for attributes, before in saved:
                attributes.clear()
                attributes.update(before)

    def transferred(self, batch: Batch) -> Batch:
        return Batch(private.transferred(self.trainer, self.module, batch.data), batch.rows)

    def as_written(self, batch: Batch) -> Tensor | None:
        """The loss with no rescaling."""
        data = batch.copy().data
        if not self.hooks.is_tried:
            trial = self.reading.trial if self.reading else Trial(self.trainer, self.module)
            self.hooks.try_on(lambda: batch.copy().data, trial.module)
        self.hooks.apply(data, self.index)
        with self.trainer.precision_plugin.train_step_context():
            loss = loss_in(self._training_step(data, self.index))
        return loss.reshape(()) if loss is not None and loss.ndim else loss

    @torch.enable_grad()
    def loss(self, batch: Batch, exact: bool = False) -> Tensor | None:
        """Scaled so that N × its gradient estimates that of all the terms. With `exact`, so does its value."""
        if exact and self.reading:
            return self.reading.weighted(partial(self.as_written, batch), *batch)
        loss = self.as_written(batch)
        if loss is None or not self.reading or not loss.grad_fn:
            return loss
        factor = self.reading.rescale(loss.grad_fn, loss, *batch)
        return loss if factor == 1 else loss * factor if factor else loss.nan_to_num() * 0

    @property
    def loss_scale(self) -> float:
        """What float16 needs, so that gradients do not underflow."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler.get_scale() if scaler else 1.0
