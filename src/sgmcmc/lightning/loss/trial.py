"""Calls of a module's training_step that leave no trace, on rows of our choosing."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sgmcmc.functional import seeded, uncompiled, working_copy
from sgmcmc.lightning import private
from sgmcmc.lightning.data.rows import Rows
from sgmcmc.lightning.loss.origins import Origins, tensors_in


class Trial:
    """`module` is a copy that shares only its parameters, so that the user's buffers, metrics and lists see nothing."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module = trainer, working_copy(module)
        vars(self.module).update(_trainer=trainer, log=ignore, log_dict=ignore)
        self._started = False
        self.prepared: dict[str, Any] = {}  # The attributes that the step needs from the module's hooks.

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        with uncompiled(), seeded(seed), torch.enable_grad(), self.trainer.precision_plugin.train_step_context():
            yield

    def batch(self, rows: Rows, indices: list[int], origins: Origins | None = None) -> Any:
        """As training_step would get it."""
        items = rows.load(indices)
        if origins and not rows.transferred and type(items) is list:
            items = [_with_own_tensors(item) for item in items]
        with origins or nullcontext():
            if origins:
                origins.mark(items)
            batch = rows.collate(items)
            if origins:
                origins.mark(batch, len(indices))
            if rows.transferred:
                return batch
            return private.transferred(self.trainer, self.module, batch)

    def hook_edits(self, batch: Any) -> bool:
        """Whether the module's on_train_batch_start changes this batch, and so is a part of its step."""
        before = [(tensor, tensor._version) for tensor in tensors_in(batch)]
        with seeded(0), suppress(AttributeError):  # It needs what an earlier hook sets up.
            self.module.on_train_batch_start(batch, 0)
        return [(id(t), t._version) for t in tensors_in(batch)] != [(id(t), version) for t, version in before]

    def loss(self, rows: Rows, indices: list[int], seed: int = 0, origins: Origins | None = None) -> Tensor | None:
        with self.running(seed):
            batch = self.batch(rows, indices, origins)
            arguments = (batch, seed)[: len(inspect.signature(self.module.training_step).parameters)]
            try:
                with origins or nullcontext():
                    output = self.module.training_step(*arguments)
            except (AttributeError, TypeError):
                if self._started:
                    raise
                self._started = True  # The step may need what the module's own hooks are about to set up.
                before = dict(vars(self.module))
                self.module.on_train_start()
                self.module.on_train_epoch_start()
                self.module.on_train_batch_start(batch, 0)
                self.prepared = {name: value for name, value in vars(self.module).items() if before.get(name) is None}
                return self.loss(rows, indices, seed, origins)
        loss = output["loss"] if isinstance(output, Mapping) else output
        return loss if loss is not None and loss.grad_fn else None


def _with_own_tensors(item: Any) -> Any:
    """Rows that share a tensor object, such as a cached label, are still different data."""
    views: dict[int, Tensor] = {}
    return tree_map_only(Tensor, lambda tensor: views.setdefault(id(tensor), tensor.detach()), item)


def ignore(*arguments: Any, **keywords: Any) -> None:
    pass
