"""What can be learned from the user's loaders: N, whether the data are plain tensors, and held-out batches."""

from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from sgmcmc.data.tensors import Batches, Split, TensorData, checksum, shuffled_rows
from sgmcmc.errors import SettingError
from sgmcmc.lightning import private

TRAIN_SCORED = 1000  # Training data on which the train metrics are computed.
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


def held_out(trainer: Any, train: Split | None, device: torch.device) -> dict[str, Any]:
    """Batches to score, in a fixed order and never divided among ranks. Tensors are kept on `device`."""
    batches: dict[str, Any] = {}
    if isinstance(trainer.datamodule, TensorData):
        batches = {
            name: part.to(device).chunks() for name, part in trainer.datamodule.splits.items() if name != "train"
        }
    elif isinstance(loader := private.given_validation_loader(trainer), DataLoader):
        batches["val"] = split.to(device).chunks() if (split := as_split(loader)) else _in_order(loader)
        first = next(iter(batches["val"]))
        if not (isinstance(first, list | tuple) and len(first) == 2):
            raise SettingError("To be scored with a likelihood, validation batches must be (input, target) pairs.")
    if train and "val" in batches:
        rows = shuffled_rows(len(train))[:TRAIN_SCORED].to(train.targets.device)
        batches["train"] = train.take(rows).to(device).chunks()
    return batches


def _in_order(loader: DataLoader) -> DataLoader:
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return loader
    sampler = index_sampler(loader)
    rows = sorted(sampler.indices) if isinstance(sampler, torch_data.SubsetRandomSampler) else None
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=rows, collate_fn=loader.collate_fn, num_workers=loader.num_workers
    )
