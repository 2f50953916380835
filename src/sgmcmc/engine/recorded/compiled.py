"""On a CPU: whole transitions, from the batch's gradient to the weights' move, traced into one function.

The trace alone does away with autograd and the model's Python. A long run also has it compiled, by Inductor.
"""

import torch
from torch import Tensor, nn

from sgmcmc.engine.chain import Chain
from sgmcmc.engine.recorded.inductor import compiled
from sgmcmc.engine.recorded.rehearsal import record
from sgmcmc.engine.recorded.rewrites import TINY, rewrites
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.engine.recorded.traced import without_overhead
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.functional import BATCHED_SIZE

COMPILING_SECONDS = 6
TRACED_STEPS, TRACED_SIZE = 1000, 10**6  # A larger model's time is all arithmetic.
UNROLLED, LONG = 8, 80_000  # In a tiny model's long run, one call takes several steps. That is slower to compile.


def cpu_steps(chain: Chain, target: ResidentTarget, wanted: bool) -> "CompiledSteps | None":
    """Compiled where that is `wanted` or pays, or else traced. A small model's gradient is traced anyway."""
    if wanted or pays(chain, target):
        return CompiledSteps(chain, target, compiles=True)
    is_middling = len(chain.state.position) == 1 and BATCHED_SIZE < target.weights.size <= TRACED_SIZE
    return CompiledSteps(chain, target, False) if is_middling and chain.setup.plan.horizon >= TRACED_STEPS else None


def pays(chain: Chain, target: ResidentTarget) -> bool:
    """From sizes and never from a clock, so that a resumed run decides alike."""
    for_rows = (1e-8 if target.full_batch else 1e-7) * target.order.batch_size  # All the data need no gathering.
    saved_seconds = 3.5e-4 + len(chain.state.position) * (3e-9 * target.weights.size + for_rows)
    if chain.state.coordinates and (basis := chain.state.coordinates.basis):  # Many more small operations.
        saved_seconds += 1e-4 * len(basis.layout) * (target.weights.size <= BATCHED_SIZE)
    layers = list(target.module.modules())
    if convolutions := [layer for layer in layers if isinstance(layer, nn.modules.conv._ConvNd)]:
        # These gain by the rewrites alone, and come out slower where those do not apply.
        biased = all(layer.bias is not None for layer in convolutions)
        pools = [layer for layer in layers if isinstance(layer, nn.MaxPool2d)]
        halving = all(side in (2, (2, 2)) for pool in pools for side in (pool.kernel_size, pool.stride))
        if not (biased and halving and target.data.channels_last and len(chain.state.position) == 1):
            return False
    return chain.setup.plan.horizon * saved_seconds >= COMPILING_SECONDS


class CompiledSteps(RecordedSteps):
    def __init__(self, chain: Chain, target: ResidentTarget, compiles: bool) -> None:
        super().__init__(chain, target)
        self.compiles = compiles
        tiny = chain.state.position.numel() * target.order.batch_size <= TINY
        self.width = UNROLLED if compiles and tiny and chain.setup.plan.horizon >= LONG else 1
        self._silence = chain.state.position.new_zeros(self.width, *chain.state.position.shape)
        self._masks = (torch.arange(self.width) < torch.arange(self.width + 1)[:, None]).unbind()

    def _prepare(self, hot: bool) -> None:
        coordinates, graphs = self.chain.state.coordinates, []
        # These change in place between steps. As constants, the compiler might fold them in.
        settings = coordinates.tensors() if coordinates else []
        self._state = [*self._changing(), self.chain.setup.potential.precision, *settings]
        inputs, faster = self._inputs(self.width, hot), rewrites(self.target.order.batch_size, self.compiles)
        self._rehearse(lambda: graphs.append(record(self._steps, inputs, faster)))
        self._function = compiled(graphs[0], inputs) if self.compiles else without_overhead(graphs[0])

    def _take(self, count: int, hot: bool) -> Tensor:
        return self._function(*self._inputs(count, hot))[0]

    def _inputs(self, count: int, hot: bool) -> list[Tensor]:
        chain, target = self.chain, self.target
        return [
            # Gathered here: compiled, the cache misses would land inside every loop that reads the batch.
            *target.gather(None if target.full_batch else target.order.span(target.state.batches, self.width)),
            chain.noise.span(chain.step, self.width) if hot else self._silence,
            chain.step_sizes(self.width),
            chain.temperatures[hot],
            self._masks[count],
            *self._state,
        ]

    def _steps(
        self, inputs: Tensor, targets: Tensor, noise: Tensor, sizes: Tensor, heat: Tensor, mask: Tensor, *state: Tensor
    ) -> tuple[Tensor]:
        """The tracer knows the chain's tensors by identity, so the chain's own methods can be traced."""
        changing, losses = self._changing(), []
        for index in range(self.width):
            before = [tensor.clone() for tensor in changing] if index else []
            batch = (inputs, targets) if self.target.full_batch else (inputs[index], targets[index])
            loss = self._transition(batch, sizes[index], heat, noise[index])
            for tensor, old in zip(changing, before, strict=False):
                tensor.copy_(torch.where(mask[index], tensor, old))
            losses.append(torch.where(mask[index], loss, 0) if index else loss)
        return (sum(losses[1:], losses[0]) / mask.sum() if self.width > 1 else losses[0],)
