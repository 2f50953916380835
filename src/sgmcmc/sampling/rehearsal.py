"""Trying a function that is about to be recorded, without changing the run."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sgmcmc.seeds import preserved_randomness


@contextmanager
def rehearsal(module: nn.Module, changing: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the tensors, attributes and generators. Raises if a recording would freeze something that changes."""
    device = next(module.parameters()).device
    start, randomness = [tensor.clone() for tensor in changing], _unrecorded_randomness(device)
    attributes = [
        (layer, name, value, tree_leaves(value)) for layer in module.modules() for name, value in vars(layer).items()
    ]
    try:
        with preserved_randomness():
            yield
            if _unrecorded_randomness(device) != randomness:
                raise RuntimeError("the model draws random numbers outside torch, or on another device")
        for layer, name, _, leaves in attributes:
            if list(map(_identity, tree_leaves(vars(layer).get(name)))) != list(map(_identity, leaves)):
                raise RuntimeError(f"{type(layer).__name__}.{name} changes as the model runs")
    finally:
        for tensor, value in zip(changing, start, strict=True):
            tensor.copy_(value)
        for layer, name, value, _ in attributes:
            vars(layer)[name] = value


def _identity(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else id(value)


def _unrecorded_randomness(device: torch.device) -> list[Any]:
    _, keys, *place = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return [random.getstate(), np.asarray(keys).tolist(), place, on_host]
