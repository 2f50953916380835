"""Whole transitions, from the batch's gradient to the weights' move, compiled into one function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from sgmcmc.sampling.chain import Chain
from sgmcmc.sampling.target import ResidentTarget
from sgmcmc.seeds import preserved_randomness

WORTHWHILE_STEPS = 40_000  # A step saves 0.3 ms or more, and compiling takes about ten seconds.
TINY = 2**13  # Up to this many numbers in all chains, one call takes several steps.
UNROLLED = 8
# On one thread sums keep their order, so a resumed run repeats them exactly.
_OPTIONS = {"cpp.threads": 1, "fallback_random": True}


def pays(module: nn.Module, position: Tensor, steps: int) -> bool:
    """Convolutions come out slower, and nothing has been measured on a GPU."""
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules())
    return steps >= WORTHWHILE_STEPS and not convolves and position.device.type == "cpu"


class Fusion:
    """It is used only once it has reproduced the plain steps; without a C++ compiler it never is."""

    def __init__(self, chain: Chain, target: ResidentTarget) -> None:
        self.chain, self.target = chain, target
        batches = len(chain.position) * target.order.batch_size * target.data.inputs[0].numel()
        self.width = UNROLLED if chain.position.numel() <= TINY and batches <= 8 * TINY else 1
        self.failure: str | None = None
        self._compiled: Callable[..., Any] | None = None
        self._silence = chain.position.new_zeros(self.width, *chain.position.shape)
        self._masks = (
            (torch.arange(self.width) < torch.arange(self.width + 1)[:, None]).to(chain.position.device).unbind()
        )
        self._state: list[Tensor] = []

    def advance(self, stop: int) -> bool:
        """Take some of the plain steps before `stop`, if the next step is one."""
        chain, target = self.chain, self.target
        count = min(chain.plain_steps(), stop - chain.step, self.width)
        if self.failure or not count:
            return False
        hot = chain.temperature_at(chain.step) > 0
        inputs = [
            # Gathered here: compiled, the cache misses would land inside every loop that reads the batch.
            *target.gather(None if target.full_batch else target.order.span(target.batches, self.width)),
            chain.noise.span(chain.step, self.width) if hot else self._silence,
            chain.step_sizes(self.width),
            chain.temperatures[hot],
            self._masks[count],
            *(self._state or self._find_state()),
        ]
        if not self._compiled and not self._compile(inputs):
            return False
        (loss,) = self._compiled(*inputs)  # type: ignore[misc]
        target.count_batches(count)
        chain.readings.add_loss(loss, count)
        chain.step += count - 1
        chain.end_step(moved=False)
        return True

    def _find_state(self) -> list[Tensor]:
        """Every tensor that a step changes, or that changes in place between steps, each once."""
        chain = self.chain
        parts = [chain.position, vars(chain.state), chain.weights.own_buffers(), chain.potential.precision]
        self._state = list({id(p): p for p in tree_leaves(parts) if isinstance(p, Tensor) and p.numel()}.values())
        return self._state

    def _steps(
        self,
        inputs: Tensor,
        targets: Tensor,
        noise: Tensor,
        sizes: Tensor,
        temperature: Tensor,
        mask: Tensor,
        *state: Tensor,
    ) -> tuple[Tensor]:
        """The tracer knows the chain's tensors by identity, so the chain's own methods can be traced."""
        chain, changing, losses = self.chain, self._changing(state), []
        for index in range(self.width):
            before = [tensor.clone() for tensor in changing] if index else []
            batch = (inputs, targets) if self.target.full_batch else (inputs[index], targets[index])
            loss, gradient = self.target.on_batch(chain.position, *batch, traceable=True)
            chain.move(chain.potential.gradient(chain.position, gradient), sizes[index], temperature, noise[index])
            chain.follow_kernel()
            for tensor, old in zip(changing, before, strict=False):
                tensor.copy_(torch.where(mask[index], tensor, old))
            losses.append(torch.where(mask[index], loss, 0))
        return (sum(losses[1:], losses[0]) / mask.sum(),)

    def _changing(self, state: Any) -> list[Tensor]:
        chain = self.chain
        ids = set(map(id, tree_leaves([chain.position, vars(chain.state), chain.weights.own_buffers()])))
        return [tensor for tensor in state if id(tensor) in ids]

    def _compile(self, inputs: list[Tensor]) -> bool:
        changing = self._changing(inputs)
        start, held = [tensor.clone() for tensor in changing], tree_leaves(vars(self.chain.state))

        def attempt(function: Callable[..., Any]) -> tuple[Any, list[Tensor]]:
            try:
                with preserved_randomness():
                    return function(*inputs), [tensor.clone() for tensor in changing]
            finally:
                torch._foreach_copy_(changing, start)

        state = self.chain.state
        momentum, extra = state.momentum, dict(state.extra)
        try:
            graph, expected = attempt(make_fx(self._steps))
            if list(map(id, tree_leaves(vars(state)))) != list(map(id, held)):
                raise TypeError("the kernel replaces its tensors instead of changing them in place")
            compiled = torch._inductor.compile(graph, list(inputs), options=_OPTIONS)
            torch.testing.assert_close(attempt(compiled)[1], expected, rtol=1e-3, atol=1e-5)
        except Exception as error:  # Whatever the cause, the plain steps are as right.
            self.failure, state.momentum, state.extra = f"{type(error).__name__}: {error}", momentum, extra
            return False
        self._compiled = compiled
        self.chain.noise.use_idle_core()
        return True
