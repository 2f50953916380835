"""Calls of a module's training_step that leave no trace, on rows of our choosing."""

import copy
import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sgmcmc.lightning import private
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.rows import Rows
from sgmcmc.seeds import preserved_randomness


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """What is read must not depend on the run's seed, nor change the run's random numbers."""
    with preserved_randomness():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield


def eager() -> AbstractContextManager:
    """A compiled graph can be neither read nor batched."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class Trial:
    """`module` is a copy that shares only its parameters, so that the user's buffers, metrics and lists see nothing."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module = trainer, _copy(module, trainer)
        if getattr(module, "_compiler_ctx", None):  # These wrap the methods of the original.
            for name in ("forward", "training_step"):
                vars(self.module).pop(name, None)
        vars(self.module).update(_trainer=trainer, log=ignore, log_dict=ignore)
        self._started = False
        self.prepared: dict[str, Any] = {}  # The attributes that the step needs from the module's hooks.

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        with eager(), seeded(seed), torch.enable_grad(), self.trainer.precision_plugin.train_step_context():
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


def _copy(module: Any, trainer: Any) -> Any:
    shared = {id(value): value for value in (trainer, *module.parameters())}
    values = [value for layer in module.modules() for name, value in vars(layer).items() if name != "_modules"]
    shared |= {id(value): value for value in values if isinstance(value, torch.utils.data.Dataset)}
    try:
        return copy.deepcopy(module, dict(shared))
    except Exception:  # It holds a lock, a file or a tensor with a history: those are shared too.
        for value in values:
            try:
                copy.deepcopy(value, shared | {id(layer): layer for layer in module.modules()})
            except Exception:
                shared[id(value)] = value
        return copy.deepcopy(module, shared)
