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
        self._helper: ThreadPoolExecutor | None = None

    def use_idle_core(self) -> None:
        """Draw one half on a second thread. Beside torch's own threads, which spin between operations, it loses."""
        if len(self._parts) > 1 and torch.get_num_threads() > 1:
            self._helper = ThreadPoolExecutor(1)

    def __getitem__(self, step: int) -> Tensor:
        self._draw(step // self._steps)
        return self._rows[step % self._steps]

    def span(self, step: int, count: int) -> Tensor:
        """[count, chains, D], from this step on."""
        if step % self._steps + count > self._steps:
            return torch.stack([self[step + offset].clone() for offset in range(count)])
        self._draw(step // self._steps)
        return self._values[step % self._steps :][:count]

    def _draw(self, chunk: int) -> None:
        if chunk == self._chunk:
            return
        self._chunk = chunk
        other = self._helper and self._helper.submit(self._fill, 1)  # torch draws normals on one thread only.
        for part in range(1 if other else len(self._parts)):
            self._fill(part)
        if other:
            other.result()

    def _fill(self, part: int) -> None:
        generator = self._generators[part].manual_seed(self._seeds[2 * self._chunk + part])
        self._parts[part].normal_(generator=generator)
