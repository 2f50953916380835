"""Randomness as a pure function of (seed, purpose, index), and the global generators' state."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def numpy_generator(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64([seed, zlib.crc32(purpose.encode()), index]))


class Seeds:
    """Seeds for torch generators, which read only 32 bits on a CPU: no two indices share one."""

    def __init__(self, seed: int, purpose: str) -> None:
        self._start, stride = numpy_generator(seed, purpose).integers(2**32, size=2).tolist()
        self._stride = stride | 1

    def __getitem__(self, index: int) -> int:
        return (self._start + index * self._stride) % 2**32


def global_state() -> dict[str, Any]:
    """What shuffling, augmentation and dropout draw from, in types that load weights-only."""
    kind, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (kind, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_global_state(state: dict[str, Any]) -> None:
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def preserved_randomness() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)
