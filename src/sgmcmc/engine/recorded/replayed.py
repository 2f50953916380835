"""On a GPU: one transition recorded as a CUDA graph, which reads its batch, step size and noise from tapes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sgmcmc.engine.chain import Chain
from sgmcmc.engine.noise import GPU_CHUNK
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.engine.target import ResidentTarget

LONGEST = 256  # Steps on a tape.


class ReplayedSteps(RecordedSteps):
    """The host fills the tapes and queues the replays; it never waits for the GPU."""

    def __init__(self, chain: Chain, target: ResidentTarget) -> None:
        super().__init__(chain, target)
        position, batch_size = chain.state.position, 0 if target.full_batch else target.order.batch_size
        self.width = max(1, min(LONGEST, GPU_CHUNK // (len(position) * max(target.weights.size, batch_size))))
        self._rows = position.new_zeros(self.width, len(position), batch_size, dtype=torch.long)
        self._noise = position.new_zeros(self.width, *position.shape)
        self._sizes, self._temperature = position.new_zeros(self.width), position.new_zeros(())
        self._cursor, self._loss = position.new_zeros(1, dtype=torch.long), position.new_zeros(len(position))

    def _prepare(self, hot: bool) -> None:
        self._rehearse(lambda: self._take(1, hot, self._step))  # Libraries set themselves up on their first call.
        self._load(1, hot)
        self._rehearse(self._record)

    def _record(self) -> None:
        with _refusing_to_wait():  # A wait while recording would leave CUDA in a broken state.
            self._step()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._step()

    def _take(self, count: int, hot: bool, step: Callable[[], None] | None = None) -> Tensor:
        self._load(count, hot)
        for _ in range(count):
            (step or self._graph.replay)()
        return self._loss / count

    def _load(self, count: int, hot: bool) -> None:
        chain, target = self.chain, self.target
        if not target.full_batch:
            self._rows[:count] = target.order.span(target.state.batches, count)
        self._noise[:count] = chain.noise.span(chain.step, count) if hot else 0
        self._sizes[:count] = chain.step_sizes(count)
        self._temperature.copy_(chain.temperatures[hot])
        self._cursor.zero_()
        self._loss.zero_()

    def _step(self) -> None:
        def read(tape: Tensor) -> Tensor:
            return tape.index_select(0, self._cursor)[0]

        batch = self.target.gather(None if self.target.full_batch else read(self._rows))
        self._loss += self._transition(batch, read(self._sizes), self._temperature, read(self._noise))
        self._cursor += 1


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
