"""What can be learned from the user's loaders: their order, and whether their data are plain tensors."""

from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from sgmcmc.data.tensors import Batches, Split, checksum

_WHOLE_SAMPLERS = (torch_data.RandomSampler, torch_data.SequentialSampler, torch_data.DistributedSampler)


def index_sampler(loader: DataLoader) -> Any:
    """The sampler that really picks the rows, inside any batch sampler or Lightning's DDP wrapper."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def is_unshuffled(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    sampler = index_sampler(loader)
    return isinstance(sampler, torch_data.SequentialSampler) or getattr(sampler, "shuffle", True) is False


def tensors_of(loader: Any) -> list[torch.Tensor] | None:
    """The tensors behind a plain DataLoader of a TensorDataset, or of a Subset of one."""
    if type(loader) is not DataLoader or not loader.batch_size or loader.collate_fn is not torch_data.default_collate:
        return None
    if type(loader.sampler) not in _WHOLE_SAMPLERS:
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


def as_split(loader: Any) -> Split | None:
    if isinstance(loader, Batches):
        return loader.split
    tensors = tensors_of(loader)
    return Split(*tensors) if tensors and len(tensors) == 2 else None  # type: ignore[arg-type]


def fingerprint(loader: Any) -> str | None:
    if isinstance(loader, Batches):
        return loader.split.fingerprint()
    return checksum(*tensors) if (tensors := tensors_of(loader)) else None
