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
from sgmcmc.lightning.data.rows import Batch
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.lightning.loss.trial import Trial, edits
from sgmcmc.model.distributions import unvalidated
from sgmcmc.posterior.step.hooks import has_method, ignore, loss_in, step_of


class OwnStep:
    """`reading` rescales each loss, and `index` is the batch_idx of Lightning's present step."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module, self.index = trainer, module, 0
        self.reading: Reading | None = None
        self._training_step = step_of(module)
        self.done_editing: list[Any] = []  # Callbacks that a batch has been through already.
        self._known_editors: list[Any] | None = None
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
        for callback in self._editors(batch):
            if callback is self.module:
                self.module.on_train_batch_start(data, self.index)
            elif callback not in self.done_editing:
                _stand_in(callback).on_train_batch_start(self.trainer, self.module, data, self.index)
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

    def _editors(self, batch: Batch) -> list[Any]:
        """The user's callbacks, and the module, whose on_train_batch_start changes a batch. That is part of a step."""
        if self._known_editors is None:
            theirs = [callback for callback in self.trainer.callbacks if _is_users(callback)]
            self._known_editors = [owner for owner in [*theirs, self.module] if self._edits(owner, batch.copy().data)]
        return self._known_editors

    def _edits(self, owner: Any, data: Any) -> bool:
        if owner is self.module and not has_method(owner, "on_train_batch_start"):
            return False
        module = (self.reading.trial if self.reading else Trial(self.trainer, self.module)).module
        if owner is self.module:
            return edits(module.on_train_batch_start, data)
        return edits(partial(_stand_in(owner).on_train_batch_start, self.trainer, module), data)


def _is_users(callback: Any) -> bool:
    package = getattr(callback.on_train_batch_start, "__module__", "").partition(".")[0]
    return package not in ("sgmcmc", "lightning", "pytorch_lightning")


def _stand_in(callback: Any) -> Any:
    """A copy whose counters and lists are its own."""
    other = copy.copy(callback)
    vars(other).update({name: copy.copy(part) for name, part in vars(other).items() if type(part) in (list, dict)})
    return other
