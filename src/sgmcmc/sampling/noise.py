"""Standard normal noise as a pure function of (seed, step), so that it needs no checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from sgmcmc.chunks import Chunks
from sgmcmc.seeds import Seeds

# Numbers drawn at once. Small models draw many steps' noise; on a CPU, large ones draw a step's in two halves.
CPU_CHUNK, GPU_CHUNK = 2**15, 2**24


class Noise(Chunks):
    """Each item is [chains, D]."""

    def __init__(self, like: Tensor, seed: int) -> None:
        steps = max(1, min((CPU_CHUNK if like.is_cpu else GPU_CHUNK) // like.numel(), 256))
        super().__init__(steps, self._draw)
        self._values = like.new_empty(steps, *like.shape)
        self._parts = self._values.view(-1).chunk(2 if like.is_cpu and like.numel() > CPU_CHUNK else 1)
        self._generators = [torch.Generator(like.device) for _ in self._parts]
        self._seeds = Seeds(seed, "noise")
        self._helper: ThreadPoolExecutor | None = None

    def use_idle_core(self) -> None:
        """Draw one half on a second thread. Beside torch's own threads, which spin between operations, it loses."""
        if len(self._parts) > 1 and torch.get_num_threads() > 1:
            self._helper = ThreadPoolExecutor(1)

    def _draw(self, chunk: int) -> Tensor:
        other = self._helper and self._helper.submit(self._fill, chunk, 1)  # torch draws normals on one thread only.
        for part in range(1 if other else len(self._parts)):
            self._fill(chunk, part)
        if other:
            other.result()
        return self._values

    def _fill(self, chunk: int, part: int) -> None:
        self._parts[part].normal_(generator=self._generators[part].manual_seed(self._seeds[2 * chunk + part]))
