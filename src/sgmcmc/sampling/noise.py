"""Standard normal noise as a pure function of (seed, step), so that it needs no checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from sgmcmc.seeds import Seeds

CHUNK = 2**15  # Small models draw many steps' noise at once; large ones draw a step's in two halves.


class Noise:
    def __init__(self, like: Tensor, seed: int) -> None:
        self._steps = max(1, min(CHUNK // like.numel(), 256))
        self._values = like.new_empty(self._steps, *like.shape)
        self._rows = self._values.unbind()
        halved = like.numel() > CHUNK and like.device.type == "cpu"
        self._parts = self._values.view(-1).chunk(2 if halved else 1)
        self._generators = [torch.Generator(like.device) for _ in self._parts]
        self._seeds, self._chunk = Seeds(seed, "noise"), -1
        self._helper = ThreadPoolExecutor(1) if halved and torch.get_num_threads() > 1 else None

    def __getitem__(self, step: int) -> Tensor:
        chunk, row = divmod(step, self._steps)
        if chunk != self._chunk:
            self._chunk = chunk
            if self._helper:  # torch draws normals on one thread only.
                other = self._helper.submit(self._fill, 1)
                self._fill(0)
                other.result()
            else:
                for part in range(len(self._parts)):
                    self._fill(part)
        return self._rows[row]

    def _fill(self, part: int) -> None:
        generator = self._generators[part].manual_seed(self._seeds[2 * self._chunk + part])
        self._parts[part].normal_(generator=generator)
