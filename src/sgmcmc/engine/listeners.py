"""The two ways to take part in a chain: an `Adapter` tunes its warm-up, and an `Observer` only listens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from sgmcmc.engine.mass import Basis, Coordinates
from sgmcmc.engine.plan import Plan
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.target import Target
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import Tensors
from sgmcmc.kernels import Kernel, Outcome, State


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run, for an `Adapter` to read.

    Attributes:
        kernel: The transition rule.
        plan: The run's `steps`, its `warm_up` and the steps after which a draw is `kept`.
        weights: The chains' flat `position`, and the `shapes` of the tensors in it.
        potential: N, as `num_data`, and the Gaussian priors.
        target: A source of further gradients, or None where the run needs only Lightning's.
        temperature: T.
        seed: That of the run's noise.
    """

    kernel: Kernel
    plan: Plan
    weights: Weights
    potential: Potential
    target: Target | None
    temperature: float
    seed: int


class Step(NamedTuple):
    """A step that is about to be taken, for an `Adapter` to read.

    Attributes:
        number: Counted from 0.
        position: The chains' weights, [chains, D].
        gradient: The estimate of ∇U there.
        step_size: η, before the schedule.
        coordinates: The mass, if there is one.
        kernel: The kernel's state.
        outcome: What the kernel returned from the step before.
        has_diverged: Tells whether the weights or the loss have run away.
    """

    number: int
    position: Tensor
    gradient: Tensor
    step_size: float
    coordinates: Coordinates | None
    kernel: State
    outcome: Outcome | None
    has_diverged: Callable[[], bool]


@dataclass(frozen=True)
class Changes:
    """What an adapter asks of the chain. Whatever is None stays as it is.

    Args:
        step_size: η = lr / N, before the schedule.
        root: A new mass, as L with L·Lᵀ its inverse: a matrix if `dense`, and else the diagonal.
        dense: See `root`.
        extra: Entries of the kernel's `State.extra`.
        position: Where the chains go. The step that was about to be taken is then left out.
        buffers: The chains' buffers, to go back to with `position`. The momentum then starts from rest.
        anchor: The point around which control variates are taken.
        quiet_until: The step before which there is no noise.
        basis: New axes for a diagonal `root`, which the chain then owns.
        scales: The prior's std for each of the layers in `Potential.learned`.
    """

    step_size: float | None = None
    root: Tensor | None = None
    dense: bool = False
    extra: dict[str, Tensor | float] = field(default_factory=dict)
    position: Tensor | None = None
    buffers: list[Tensor] | None = None
    anchor: Tensor | None = None
    quiet_until: int | None = None
    basis: Basis | None = None
    scales: list[float] | None = None


class Adapter:
    """Learns something in the warm-up, and hands it back as `Changes`. A subclass defines `observe`.

    All that it remembers goes in `state`, a dataclass of tensors and plain values, which is checkpointed.
    """

    state: Any = None

    def start(self, setup: Setup) -> Changes | None:
        """Before a new run's first step."""
        return None

    def resume(self, setup: Setup) -> Changes | None:
        """Before a resumed run's first step."""
        return None

    def next_look(self, setup: Setup, step: int) -> int:
        """The first step from this one on that it must observe. The steps between may be recorded ones."""
        return step

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        raise NotImplementedError

    def recover(self, setup: Setup, step_size: float) -> Changes | None:
        """A way back from a divergence, if it knows one."""
        return None


class Observer:
    """Hears of each step that is not a recorded one, and of each draw."""

    def on_step(self, step: Step) -> None:
        pass

    def on_draw(self, index: int, draw: Tensors) -> None:
        pass


class Collector(Protocol):
    def draw(self, setup: Setup, index: int) -> tuple[Tensor, Tensors]:
        """The position and buffers to keep, where those are not the chain's own."""
