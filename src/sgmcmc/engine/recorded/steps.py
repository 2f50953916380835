"""What the fast ways of stepping share: the transition as tensor operations, and the check against plain steps."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sgmcmc.engine.chain import Chain
from sgmcmc.engine.recorded.rehearsal import rehearsal
from sgmcmc.engine.target import ResidentTarget


class FastSteps:
    """Takes up to `width` plain steps at a time, once it has reproduced them. If it cannot, `failure` says why."""

    width: int

    def __init__(self, chain: Chain, target: ResidentTarget) -> None:
        self.chain, self.target = chain, target
        self.failure: str | None = None
        self.preparing_seconds = 0.0
        self._ready = False

    def advance(self, stop: int) -> bool:
        """Take some of the plain steps before `stop`, if the next step is one."""
        chain = self.chain
        count = 0 if self.failure else min(chain.plain_steps(), stop - chain.step, self.width)
        if not count:
            return False
        hot = chain.temperature_at(chain.step) > 0
        if not (self._ready or self._try_to_prepare(hot)):
            return False
        chain.readings.add_loss(self._take(count, hot), count)
        self.target.count_batches(count)
        chain.step += count - 1
        chain.end_step(moved=False)
        return True

    def _prepare(self, hot: bool) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Build the fast steps. Returns two ways to take the same few: plain, and fast."""
        raise NotImplementedError

    def _take(self, count: int, hot: bool) -> Tensor:
        """Move the chain's tensors, but not its clock. Returns each chain's mean loss."""
        raise NotImplementedError

    def _transition(self, batch: tuple[Tensor, ...], step_size: Tensor, temperature: Tensor, noise: Tensor) -> Tensor:
        chain = self.chain
        loss, gradient = self.target.on_batch(chain.position, *batch, traceable=True)
        chain.move(chain.potential.gradient(chain.position, gradient), step_size, temperature, noise)
        chain.follow_kernel()
        return loss

    def _changing(self) -> list[Tensor]:
        """Every tensor that a step changes, each once."""
        chain = self.chain
        tensors = tree_leaves([chain.position, vars(chain.state), chain.weights.own_buffers()])
        return list({id(tensor): tensor for tensor in tensors if tensor.numel()}.values())

    def _rehearse(self, steps: Callable[[], Any]) -> list[Tensor]:
        """Where `steps` would leave the chain."""
        changing = self._changing()
        with rehearsal(self.target.module, changing):
            steps()
            if list(map(id, self._changing())) != list(map(id, changing)):
                raise TypeError("the kernel replaces its tensors instead of changing them in place")
            return [tensor.clone() for tensor in changing]

    def _try_to_prepare(self, hot: bool) -> bool:
        state, started = self.chain.state, time.perf_counter()
        held = state.position, state.momentum, dict(state.extra)
        try:
            plain, fast = self._prepare(hot)
            torch.testing.assert_close(self._rehearse(fast), self._rehearse(plain), rtol=1e-3, atol=1e-5)
            self._ready = True
        except Exception as error:  # Whatever the cause, the plain steps are as right.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.failure = "There is no C++ compiler: install g++." if "InvalidCxxCompiler" in cause else cause
            state.position, state.momentum, state.extra = held
        self.preparing_seconds = time.perf_counter() - started
        return self._ready
