"""An endless sequence of tensors that is made many items at a time."""

from collections.abc import Callable

import torch
from torch import Tensor


class Chunks:
    """`make(k)` stacks the k-th `length` items. It may reuse its memory."""

    def __init__(self, length: int, make: Callable[[int], Tensor]) -> None:
        self._length, self._make = length, make
        self._number, self._chunk = -1, torch.empty(0)

    def __getitem__(self, index: int) -> Tensor:
        return self._holding(index)[index % self._length]

    def span(self, start: int, count: int) -> Tensor:
        """So many items, stacked."""
        offset = start % self._length
        head = self._holding(start)[offset : offset + count]
        found = min(count, self._length - offset)
        return head if found == count else torch.cat([head.clone(), self.span(start + found, count - found)])

    def _holding(self, index: int) -> Tensor:
        if (number := index // self._length) != self._number:
            self._number, self._chunk = number, self._make(number)
        return self._chunk
