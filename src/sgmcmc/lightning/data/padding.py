"""DDP repeats rows so that every rank has as many. A repeated row must not count twice."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from sgmcmc.model.layers import random_layers


class Padding:
    """A repeated row is its rank's last. It is left out; or, being a batch on its own, served with no weight."""

    def __init__(self, sampler: DistributedSampler, rows: int, batch_size: int) -> None:
        self._sampler, self._before = sampler, (sampler.total_size, sampler.num_samples)
        self.own_rows = len(range(sampler.rank, rows, sampler.num_replicas))
        self.mean_rows = rows / sampler.num_replicas
        if self.own_rows % batch_size:  # Otherwise this rank would take one step fewer than the others.
            sampler.total_size, sampler.num_samples = rows, self.own_rows

    @classmethod
    def remove(cls, loader: DataLoader, module: Any) -> "Padding | None":
        sampler: Any = loader.sampler
        if not isinstance(sampler, DistributedSampler) or not loader.batch_size or loader.drop_last:
            return None
        rows = len(sampler.dataset)  # type: ignore[arg-type]
        alone = rows // sampler.num_replicas % loader.batch_size == 1
        if sampler.total_size <= rows or (alone and "BatchNorm" in random_layers(module)):  # It needs two rows.
            return None
        return cls(sampler, rows, loader.batch_size)

    def restore(self) -> None:
        self._sampler.total_size, self._sampler.num_samples = self._before
