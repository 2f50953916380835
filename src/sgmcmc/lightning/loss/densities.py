"""Whether a density that a loss writes out has been divided by a constant, as a flow's loss per dimension has.

A constant factor may belong to the density, as 1 / (2σ²) does. But beside a learned normaliser, a square weighs at
least 1/2 and an absolute value or a `log_prob` at least 1; and some term of every density weighs 1, or all weigh 1/2.
"""

import math
from typing import NamedTuple

from sgmcmc.lightning.loss.graph import SIZES, Node, Part, inputs, kind, parts_of
from sgmcmc.lightning.loss.origins import Origins

_ERRORS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_SLACK = 0.999


class Summand(NamedTuple):
    """`least` is the weight that it has in a density, where its form shows that."""

    node: Node
    weight: float
    least: float | None


def summands(part: Part, weight: float, origins: Origins) -> list[Summand]:
    """Of terms that have this `weight` in the log-likelihood as it was read."""
    is_sum = kind(part.node) in ("Add", "Sub", "Rsub")
    found = []
    for inner in parts_of(part.node, origins.device, "Mean", down_to=origins.likelihoods) if is_sum else [part]:
        is_plain = not inner.learned_scale and not (is_sum and inner.uneven)
        least = _least_weight(inner.node, origins) if is_plain else None
        found.append(Summand(inner.node, weight * (inner.coefficient if is_sum else 1), least))
    return found


def is_scaled(found: list[Summand], has_normaliser: bool) -> bool:
    """`has_normaliser` says that the loss has one more part, outside these."""
    others = [summand.weight for summand in found if summand.least is None]
    if not (others or has_normaliser or any(summand.least == 1 and kind(summand.node) != "Abs" for summand in found)):
        return False  # Errors alone, whose factor is their noise level.
    heaviest = max(others, default=0)
    light = [summand for summand in found if summand.weight < _SLACK * (summand.least or 0)]
    if any(heaviest < _SLACK or not is_error(summand.node) for summand in light):  # An error may be another head's.
        return True
    if any(math.isclose(summand.weight * math.log(2), summand.least or 1, rel_tol=1e-3) for summand in found):
        return True  # In bits.
    halves = (len(found) > 1 or has_normaliser) and heaviest > _SLACK / 2
    return len(others) == len(found) and heaviest < _SLACK and not halves


def is_error(node: Node) -> bool:
    """The size of a difference, however it is written."""
    name, below = kind(node), inputs(node)
    size = name in SIZES or (name == "Mul" and len(below) == 2)
    return name in _ERRORS or (size and all(kind(n) in ("Sub", "Rsub") or is_error(n) for n in below))


def _least_weight(node: Node, origins: Origins) -> float | None:
    name, below = kind(node), inputs(node)
    if node in origins.likelihoods or name == "Abs":
        return 1.0
    is_square = (
        getattr(node, "_saved_exponent", None) == 2 if name == "Pow" else len(below) == 2 and below[0] is below[1]
    )
    return 0.5 if (is_square and name in ("Pow", "Mul")) or is_error(node) else None
