"""Data as tensors, with batches that are a pure function of (seed, batch number)."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.chunks import Chunks
from sgmcmc.compat import LightningDataModule
from sgmcmc.functional import in_pieces
from sgmcmc.limits import check_limits
from sgmcmc.seeds import numpy_generator


@dataclass(frozen=True)
class Split:
    """`augment` changes a batch of training inputs at random. `notes` say what was done to the user's file."""

    inputs: Tensor
    targets: Tensor
    augment: Callable[[Tensor], Tensor] | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def channels_last(self) -> bool:
        """Whether the inputs are colour images that lie in memory pixel by pixel."""
        return self.inputs.is_contiguous(memory_format=torch.channels_last) and not self.inputs.is_contiguous()

    def to(self, device: torch.device) -> "Split":
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))

    def take(self, rows: Tensor) -> "Split":
        if self.channels_last:
            # Gathered in memory order: faster, and convolutions want it so.
            inputs = self.inputs.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
        elif self.inputs.is_cpu and self.inputs.dtype == torch.int64 and self.inputs.is_contiguous():
            inputs = torch.from_numpy(self.inputs.numpy().take(rows.numpy(), 0))  # Twice as fast for rows of a few ids.
        else:
            inputs = self.inputs.index_select(0, rows)
        return Split(inputs, self.targets.index_select(0, rows), self.augment, self.notes)

    def training_batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.take(rows)
        return self.augment(batch.inputs) if self.augment else batch.inputs, batch.targets

    def chunks(self) -> list[tuple[Tensor, Tensor]]:
        """All the data, in order."""
        pieces = in_pieces(self.inputs)
        return list(zip(pieces, self.targets.split(len(pieces[0])), strict=True))

    def fingerprint(self) -> str:
        return checksum(self.inputs, self.targets)


def checksum(*tensors: Tensor) -> str:
    value = 0
    for tensor in tensors:
        for part in torch.atleast_1d(tensor.detach()).split(4096):
            value = zlib.crc32(part.cpu().contiguous().flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


class BatchOrder(Chunks):
    """The rows [chains, batch_size] of each batch. Each pass over the data is a fresh shuffle for each chain.

    A short last batch is filled up from the start of its pass, so all batches have one size.
    `independent` draws rows with replacement, for methods that rely on independent gradient noise.
    """

    def __init__(
        self, rows: int, batch_size: int, seed: int, chains: int = 1, independent: bool = False, device: Any = "cpu"
    ) -> None:
        self.rows, self.seed, self.chains, self.independent = rows, seed, chains, independent
        self.batch_size, self.device = min(batch_size, rows), torch.device(device)
        self.per_pass = -(-rows // self.batch_size)
        # Passes that are shuffled together, to spread the overhead.
        self._passes = max(1, (2**16 if self.device.type == "cpu" else 2**20) // (rows * chains))
        super().__init__(self._passes * self.per_pass, self._batches)

    def _batches(self, group: int) -> Tensor:
        random = numpy_generator(self.seed, "batches", group)
        if self.independent:
            rows = random.integers(self.rows, size=(self._passes * self.per_pass, self.chains, self.batch_size))
            return torch.from_numpy(rows).to(self.device)
        order = self._shuffles(random, (self._passes, self.chains, self.rows))
        order = torch.cat([order, order[..., : -self.rows % self.batch_size]], 2)
        return order.unflatten(2, (self.per_pass, -1)).transpose(1, 2).flatten(0, 1).contiguous()

    def _shuffles(self, random: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
        if self.device.type == "cpu":
            order = np.tile(np.arange(self.rows), (*shape[:-1], 1))
            return torch.from_numpy(random.permuted(order, axis=-1, out=order))
        # The host would shuffle more slowly than a GPU steps.
        generator = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        return torch.rand(shape, generator=generator, device=self.device, dtype=torch.float64).argsort(stable=True)


class Batches:
    """A training loader that resumes exactly. Under DDP each rank takes its share of every batch."""

    def __init__(self, split: Split, batch_size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self.split, self.order = split, BatchOrder(len(split), batch_size, seed)
        self.batch_size, self.rank, self.ranks, self.served = self.order.batch_size, rank, ranks, 0
        self.notes = list(split.notes)

    def __len__(self) -> int:
        return self.order.per_pass

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(self.served % len(self), len(self)):
            self.served += 1
            rows = self.order[self.served - 1][0]
            yield self.split.training_batch(rows[self.rank :: self.ranks])

    def state_dict(self) -> dict[str, int]:
        return {"served": self.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.served = state["served"]


class TensorData(LightningDataModule):
    """A subclass defines `load`. `schema` holds what a model must know of the data, in plain types."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        check_limits(batch_size=batch_size)
        self.batch_size, self.seed = batch_size, 0
        self.splits: dict[str, Split] = {}
        self.schema: dict[str, Any] = {}

    def load(self) -> dict[str, Split]:
        """`train`, and `val` and `test` if there are any. The split must not depend on the run's seed."""
        raise NotImplementedError

    def setup(self, stage: str = "fit") -> None:
        self.splits = self.splits or {name: split for name, split in self.load().items() if len(split)}

    def train_dataloader(self) -> Batches:
        place = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return Batches(self.splits["train"], self.batch_size, self.seed, *place)

    def val_dataloader(self) -> Any:
        return self._in_order("val")

    def test_dataloader(self) -> Any:
        return self._in_order("test")

    def _in_order(self, name: str) -> Any:
        if name not in self.splits:
            return []
        # Lightning would take a list of batches for a list of loaders.
        return _Sized(self.splits[name].chunks())


@dataclass
class _Sized:
    batches: list[tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(self.batches)


def shuffled_rows(count: int) -> Tensor:
    """The order in which data are split: the same in every run."""
    return torch.from_numpy(np.random.default_rng(0).permutation(count))
