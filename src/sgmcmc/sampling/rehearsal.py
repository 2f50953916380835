"""Trying a function that is about to be recorded, without changing the run."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.seeds import preserved_randomness


@contextmanager
def rehearsal(changing: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Puts the tensors and the generators back. Raises if a recording would freeze a random number."""
    start, before = [tensor.clone() for tensor in changing], _unrecorded_randomness(device)
    try:
        with preserved_randomness():
            yield
            if _unrecorded_randomness(device) != before:
                raise RuntimeError("the model draws random numbers outside torch, or on another device")
    finally:
        for tensor, value in zip(changing, start, strict=True):
            tensor.copy_(value)


def _unrecorded_randomness(device: torch.device) -> list[Any]:
    _, keys, *place = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return [random.getstate(), np.asarray(keys).tolist(), place, on_host]
