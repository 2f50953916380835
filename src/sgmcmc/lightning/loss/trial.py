"""Calls of a module's training_step that leave no trace, on rows of our choosing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sgmcmc.batches import tensors_in
from sgmcmc.functional import seeded, uncompiled, working_copy
from sgmcmc.lightning import private
from sgmcmc.lightning.data.rows import Rows
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.posterior.step.hooks import ignore, loss_in, run_start_hooks, step_of

REPEATS = 8  # Of one batch, to meet a branch that is taken at random.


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
            for tensors in map(tensors_in, items if rows.repeated else []):
                origins.mark_copies([tensor for place, tensor in enumerate(tensors) if place in rows.repeated])
        with origins or nullcontext():
            if origins:
                origins.mark(items)
            batch = rows.collate(items)
            if origins:
                origins.mark(batch, len(indices))
            if rows.transferred:
                return batch
            return private.transferred(self.trainer, self.module, batch)

    def carries_state(self, rows: Rows) -> bool:
        """Whether a batch's loss depends on the batch before it, other than through buffers, which each chain has."""
        batch, other = rows.indices[: rows.batch_size], rows.indices[-rows.batch_size :][::-1]
        stored = self.module.state_dict().keys()
        buffers = {n: b.clone() for n, b in self.module.named_buffers() if n in stored and b.layout == torch.strided}
        losses = []
        for indices in (other, batch, batch):
            for name, value in buffers.items():
                self.module.get_buffer(name).data = value.clone()
            loss = self.loss(rows, indices)
            losses.append(math.nan if loss is None else loss.item())
        return abs(losses[1] - losses[2]) > 1e-5 * (1 + abs(losses[1]))

    def loss(self, rows: Rows, indices: list[int], seed: int = 0, origins: Origins | None = None) -> Tensor | None:
        with self.running(seed):
            batch = self.batch(rows, indices, origins)
            try:
                with origins or nullcontext():
                    loss = loss_in(step_of(self.module)(batch, seed))
            except (AttributeError, TypeError):
                if self._started:
                    raise
                self._started = True
                before = dict(vars(self.module))
                run_start_hooks(self.module, batch)
                self.prepared = {name: value for name, value in vars(self.module).items() if before.get(name) is None}
                return self.loss(rows, indices, seed, origins)
        return loss if loss is not None and loss.grad_fn else None


def _with_own_tensors(item: Any) -> Any:
    """Rows that share a tensor object, such as a cached label, are still different data."""
    views: dict[int, Tensor] = {}
    return tree_map_only(Tensor, lambda tensor: views.setdefault(id(tensor), tensor.detach()), item)
