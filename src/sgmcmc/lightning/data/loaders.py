"""What can be learned from the user's loaders: their order, and whether their data are plain tensors."""

from collections.abc import Sized
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from sgmcmc.data.tensors import Batches, Split, checksum


def index_sampler(loader: DataLoader) -> Any:
    """The sampler that really picks the rows, inside any batch sampler or Lightning's DDP wrapper."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def is_divided_by_lightning(loader: DataLoader) -> bool:
    """Whether Lightning shares out among the ranks what the user's sampler serves, which is then all the rows."""
    return index_sampler(loader) is not getattr(loader.batch_sampler, "sampler", loader.sampler)


def is_unshuffled(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    sampler = index_sampler(loader)
    return isinstance(sampler, torch_data.SequentialSampler) or getattr(sampler, "shuffle", True) is False


def tensors_of(loader: Any) -> list[torch.Tensor] | None:
    """The tensors behind a plain DataLoader of a TensorDataset, or of a Subset of one."""
    if type(loader) is not DataLoader or not loader.batch_size or loader.collate_fn is not torch_data.default_collate:
        return None
    if not _serves_every_row(loader):
        return None
    dataset, subsets = loader.dataset, []
    while type(dataset) is torch_data.Subset:
        subsets.append(torch.as_tensor(dataset.indices))
        dataset = dataset.dataset
    if type(dataset) is not torch_data.TensorDataset:
        return None
    tensors = list(dataset.tensors)
    for rows in reversed(subsets):
        tensors = [tensor[rows] for tensor in tensors]
    return tensors


def _serves_every_row(loader: Any) -> bool:
    """Even torch's plain samplers may have been made for a shorter list than the data set."""
    if type(loader.sampler) is torch_data.DistributedSampler:
        return len(loader.sampler.dataset) == len(loader.dataset)  # type: ignore[arg-type]
    is_plain = type(loader.sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler)
    return is_plain and isinstance(loader.dataset, Sized) and len(loader.sampler.data_source) == len(loader.dataset)


def as_split(loader: Any) -> Split | None:
    if isinstance(loader, Batches):
        return loader.split
    tensors = tensors_of(loader)
    return Split(*tensors) if tensors and len(tensors) == 2 else None  # type: ignore[arg-type]


def fingerprint(loader: Any) -> str | None:
    if isinstance(loader, Batches):
        return loader.split.fingerprint()
    return checksum(*tensors) if (tensors := tensors_of(loader)) else None
