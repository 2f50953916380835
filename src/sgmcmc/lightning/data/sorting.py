"""Rows that are served in a fixed order must not be sorted, or a batch is no fair sample of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.loaders import tensors_of
from sgmcmc.lightning.data.rows import load_items

BLOCKS = 8  # Stretches of consecutive rows, whose means are compared.


def refuse_sorted(loader: DataLoader, order: Sequence[int], step_rows: float) -> None:
    """An analysis of variance of each column, between stretches of the epoch that are a step long or more."""
    blocks = min(BLOCKS, round(len(order) / step_rows))
    if blocks < 2:
        return
    places, columns = _columns(loader, order)
    columns = columns[:, np.isfinite(columns).all(0) & (columns.std(0) > 0)]
    block = places * blocks // len(order)
    standard = (columns - columns.mean(0)) / columns.std(0)
    between = sum(standard[block == which].sum(0) ** 2 / (block == which).sum() for which in np.unique(block))
    # A column of row numbers is sorted, but it is no datum.
    numbering = (np.diff(columns, axis=0) == np.diff(np.asarray(order)[places])[:, None]).all(0)
    if np.any(between * ~numbering > 24 + 6 * (blocks - 1)):  # Random order gives about blocks − 1.
        raise SettingError(
            "The loader does not shuffle, and its rows are sorted or grouped: one stretch of the epoch differs from "
            "another far more than chance allows. The chain would follow each stretch in turn. Pass shuffle=True."
        )


def _columns(loader: DataLoader, order: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced places in the epoch, and the numbers of the rows there. A large tensor stands as its mean."""

    def numbers(item: Any) -> list[np.ndarray]:
        leaves = tree_leaves(dict(item) if hasattr(item, "keys") else item)
        kept = [leaf for leaf in leaves if isinstance(leaf, int | float | np.number | np.ndarray | torch.Tensor)]
        tensors = [torch.as_tensor(leaf) for leaf in kept if getattr(getattr(leaf, "dtype", 0), "kind", "f") in "fiub"]
        return [tensor.detach().to_dense().cpu().double().flatten().numpy() for tensor in tensors]

    with seeded(0):
        size = sum(map(len, numbers(load_items(loader.dataset, [order[0]])[0])))
        count = min(len(order), max(64, min(4096 if tensors_of(loader) else 512, 2**22 // max(size, 1))))
        places = np.linspace(0, len(order) - 1, count).astype(int)
        items = [numbers(item) for item in load_items(loader.dataset, [order[place] for place in places])]
    if len({len(item) for item in items}) > 1:  # Lists of different lengths.
        items = [[np.concatenate([np.zeros(1), *item]).mean(keepdims=True), *item[-1:]] for item in items]
    fields = [
        np.stack(field) if {len(x) for x in field} == {len(field[0])} and len(field[0]) <= 64 else _means(field)
        for field in zip(*items, strict=False)
    ]
    return places, np.concatenate([np.zeros((count, 0)), *fields], 1)


def _means(field: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([[values.sum() / max(len(values), 1)] for values in field])
