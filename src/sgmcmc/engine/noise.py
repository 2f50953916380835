"""Standard normal noise as a pure function of (seed, step), so that it needs no checkpoint."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from sgmcmc.chunks import Chunks
from sgmcmc.seeds import Seeds

CPU_CHUNK, GPU_CHUNK = 2**23, 2**24  # Numbers drawn at once, for up to 256 steps.
PART = 2**17  # torch draws normals on one thread, so on a CPU each part has a generator and threads share them out.


class Noise(Chunks):
    """Each item is [chains, D], and is the same for any number of threads."""

    def __init__(self, like: Tensor, seed: int) -> None:
        steps = max(1, min((CPU_CHUNK if like.is_cpu else GPU_CHUNK) // like.numel(), 256))
        super().__init__(steps, self._draw)
        self._buffers, self._seeds = [like.new_empty(steps, *like.shape)], Seeds(seed, "noise")
        self._part = PART if like.is_cpu else steps * like.numel()
        helpers = torch.get_num_threads() - 1 if steps * like.numel() > self._part else 0
        self._helpers = ThreadPoolExecutor(helpers) if helpers else None
        self._begun = -1
        self._jobs: list[tuple[Callable[[], None], Future[None] | None]] = []

    def draw_ahead(self, threads: int) -> None:
        """Draw each chunk while the last is in use. That pays only if the steps leave so many cores idle."""
        self._helpers = ThreadPoolExecutor(threads)
        self._buffers.append(torch.empty_like(self._buffers[0]))

    def _draw(self, chunk: int) -> Tensor:
        if self._begun != chunk:
            self._begin(chunk)
        self._finish()
        if len(self._buffers) > 1:
            self._begin(chunk + 1)
        return self._buffers[chunk % len(self._buffers)]

    def _begin(self, chunk: int) -> None:
        self._finish()  # A chunk that was drawn ahead in vain may be using the buffer.
        parts = self._buffers[chunk % len(self._buffers)].view(-1).split(self._part)
        fills = [partial(_fill, part, self._seeds[chunk * len(parts) + index]) for index, part in enumerate(parts)]
        self._begun = chunk
        self._jobs = [(fill, self._helpers.submit(fill) if self._helpers else None) for fill in fills]

    def _finish(self) -> None:
        while self._jobs:  # From the last part, as the helpers start from the first.
            fill, helped = self._jobs.pop()
            if helped and not helped.cancel():
                helped.result()
            else:
                fill()


def _fill(part: Tensor, seed: int) -> None:
    part.normal_(generator=torch.Generator(part.device).manual_seed(seed))
