"""What is known of a loss once it has been read: which of its parts are likelihood terms, and how they are scaled."""

import math
from dataclasses import dataclass, field

from sgmcmc.lightning.loss.graph import Part


@dataclass
class OwnFactor:
    """The share of a term's weight that belongs to its likelihood, such as 1 / (2σ²), and not to the averaging.

    It is `constant` × the part's factors at `depths`, which may change from batch to batch.
    """

    depths: frozenset[int] = frozenset()
    constant: float = 1.0

    def of(self, part: Part) -> float:
        return self.constant * math.prod(factor.value for factor in part.factors if factor.depth in self.depths)


@dataclass
class Head:
    """The parts that share a set of targets. Both dicts are keyed by a part's index."""

    own_factors: dict[int, OwnFactor]
    uses: dict[int, int]  # How often each part holds each target.
    pooled: bool  # The parts add up to one likelihood, where otherwise each is a copy of it.

    @property
    def copies(self) -> int:
        return sum(self.uses.values())

    def divisor(self, parts: list[Part]) -> float:
        """The head's loss times this is its negative log-likelihood, summed over the batch."""
        own = {index: factor.of(parts[index]) for index, factor in self.own_factors.items()}
        weight = sum(
            self.uses[index] * parts[index].weight / (sum(own.values()) if self.pooled else factor)
            for index, factor in own.items()
            if factor
        )
        return 1 / weight if weight else 0.0

    def terms(self, parts: list[Part]) -> float:
        return sum(parts[index].count for index in self.uses) / self.copies


@dataclass
class Structure:
    """It holds for every batch whose loss is computed by the same operations. Parts are named by their index."""

    heads: list[Head] = field(default_factory=list)
    penalties: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # Why the loss is no likelihood; see faults.py.
    divisor_per_term: dict[int, float] = field(default_factory=dict)  # Of each head's parts: 1 for a plain mean.
    countable: bool = True  # Otherwise a row counts as one term.
    ambiguity: str = ""  # Why the terms cannot be counted, unless the user gives their number.
    scaled: bool = False  # It writes out a density, with a constant factor that may be no part of it.
    switched_off: list[int] = field(default_factory=list)  # Multiplied by zero.
    weighted_by_targets: list[int] = field(default_factory=list)  # As y·z is, in a Poisson's exp(z) − y·z.
    undivided: list[int] = field(default_factory=list)  # Sums that were not seen to be divided by a count.

    def total_divisor(self, parts: list[Part]) -> float:
        """What the heads' terms are divided by, with every constant factor taken as part of it."""
        weight = sum(parts[index].weight for index in self.divisor_per_term)
        return 1 / weight if weight else 0.0


def all_close(values: list[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-3) for value in values)
