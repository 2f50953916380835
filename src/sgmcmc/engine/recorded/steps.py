"""What the two kinds of recording share: the transition as tensor operations, and the check against plain steps."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sgmcmc.engine.chain import Chain
from sgmcmc.engine.recorded.rehearsal import agree, rehearsal
from sgmcmc.engine.target import ResidentTarget

CHECKS = 16


class RecordedSteps:
    """Takes up to `width` plain steps at a time, for as long as it reproduces them. If not, `failure` says why."""

    width: int
    compiles = True  # If it only traces, its failure is not worth a message.

    def __init__(self, chain: Chain, target: ResidentTarget) -> None:
        self.chain, self.target = chain, target
        self.failure: str | None = None
        self.preparing_seconds = 0.0
        self._ready, self._checks, self._next_check = False, 0, 0

    def advance(self, stop: int) -> bool:
        """Take some of the plain steps before `stop`, if the next step is one."""
        chain = self.chain
        count = 0 if self.failure else min(chain.plain_steps(), stop - chain.step, self.width)
        if not count:
            return False
        hot = chain.temperature_at(chain.step) > 0
        if chain.step >= self._next_check and not self._check(hot):
            return False
        chain.state.readings.add_loss(self._take(count, hot), count)
        self.target.count_batches(count)
        chain.end_step(count)
        return True

    def _prepare(self, hot: bool) -> None:
        """Make the recording."""
        raise NotImplementedError

    def _take(self, count: int, hot: bool) -> Tensor:
        """Move the chain's tensors, but not its clock. Returns each chain's mean loss."""
        raise NotImplementedError

    def _transition(self, batch: tuple[Tensor, ...], step_size: Tensor, temperature: Tensor, noise: Tensor) -> Tensor:
        position = self.chain.state.position
        loss, gradient = self.target.on_batch(position, *batch, traceable=True)
        self.chain.move(loss, self.chain.setup.potential.gradient(position, gradient), step_size, temperature, noise)
        return loss

    def _changing(self) -> list[Tensor]:
        """Every tensor that a step changes, each once."""
        state = self.chain.state
        outcomes = [state.readings.outcomes, state.readings.last_outcome]
        tensors = tree_leaves([state.position, vars(state.kernel), outcomes, self.target.weights.own_buffers()])
        return list({id(tensor): tensor for tensor in tensors if tensor is not None and tensor.numel()}.values())

    def _rehearse(self, steps: Callable[[], Any]) -> list[Tensor]:
        """What `steps` returns, and then where it would leave the chain."""
        changing = self._changing()
        with rehearsal(self.target.module, changing):
            result = steps()
            if list(map(id, self._changing())) != list(map(id, changing)):
                raise TypeError("the kernel replaces its tensors instead of changing them in place")
            return [result, *(tensor.clone() for tensor in changing)]

    def _plain(self, count: int, hot: bool) -> Tensor:
        """What `_take` must reproduce."""
        chain, target, losses = self.chain, self.target, []
        for index, size in enumerate(chain.step_sizes(count)):
            batch = target.gather(None if target.full_batch else target.order[target.state.batches + index])
            noise = chain.noise[chain.step + index] if hot else torch.zeros_like(chain.state.position)
            losses.append(self._transition(batch, size, chain.temperatures[hot], noise))
        return torch.stack(losses).mean(0)

    def _check(self, hot: bool) -> bool:
        """Compare the recording with the model as it is now: often at first, and then `CHECKS` times a run."""
        kernel, started = self.chain.state.kernel, time.perf_counter()
        held, count = vars(kernel) | {"extra": dict(kernel.extra)}, 1 if self._ready else min(2, self.width)
        try:
            if not self._ready:
                self._prepare(hot)
            loss, *tensors = self._rehearse(lambda: self._take(count, hot))
            plain_loss, *plain_tensors = self._rehearse(lambda: self._plain(count, hot))
            # Rounding may tip one proposal's acceptance, after which that chain's tensors are far apart.
            tensors_count = not (self._ready and self.chain.setup.kernel.proposes)
            if not agree([loss], [plain_loss], 1e-4) or (tensors_count and not agree(tensors, plain_tensors, 1e-2)):
                raise ValueError(f"the recording differs from the model at step {self.chain.step:,}")
        except Exception as error:  # Whatever the cause, the plain steps are as right.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.failure = "There is no C++ compiler: install g++." if "InvalidCxxCompiler" in cause else cause
            vars(kernel).update(held)
        if not self._ready:
            self._ready, self.preparing_seconds = True, time.perf_counter() - started
        self._checks += 1
        self._next_check = self.chain.step + min(8**self._checks, self.chain.setup.plan.horizon // CHECKS)
        return not self.failure
