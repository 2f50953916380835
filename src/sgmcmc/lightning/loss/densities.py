"""Whether a density that a loss writes out is scaled by a constant, as a flow's loss per dimension is.

A constant factor may belong to the density, as 1 / (2σ²) does. But beside a learned normaliser, a square weighs at
least 1/2 and an absolute value or a `log_prob` at least 1; and some term of every density weighs 1, or all weigh 1/2.
An error |r|ᵖ / sᵉ with a learned scale s integrates to a constant only beside (e / p)·log s.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from sgmcmc.lightning.loss.graph import RESHAPES, SIZES, Node, Part, inputs, kind, parts_of
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.structure import Structure, all_close
from sgmcmc.lightning.loss.terms import is_likelihood

_ERRORS = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_LOG_PROBABILITIES = ("Logsumexp", "Softplus", "LogSigmoid")
_SLACK = 0.999

Powers = dict[tuple[Node, bool], float]  # A product's factors: each node, or if True its exponential, to a power.


class Summand(NamedTuple):
    """One of the things that a written-out density adds up, such as its square or its log σ."""

    part: Part
    weight: float
    least: float | None  # The smallest weight that it can have in a density, where its form shows that.
    share: float  # A number that is added to n terms has the weight of all n, and a share of 1 / n.
    terms: float
    sign: int

    @property
    def node(self) -> Node:
        return self.part.node


def seems_scaled(structure: Structure, parts: list[Part], targets: dict[int, Tensor | None], origins: Origins) -> bool:
    """Whether the parts that write a density out have been divided or multiplied by a constant."""
    heads = [head for head in structure.heads if head.pooled or head.copies == 1]
    written = [(i, head) for head in heads for i in head.uses if not is_likelihood(parts[i], origins)]
    found = [each for i, head in written for each in _summands(parts[i], head.own_factors[i].of(parts[i]), origins)]
    # Parts with no target are pieces of one density, which must keep their proportions.
    pieces = [head.divisor(parts) for i, head in written if targets[i] is None and not is_error(parts[i].node)]
    has_normaliser = len(structure.divisor_per_term) + len(structure.switched_off) < len(parts)
    if not found:
        return False
    others = [
        part
        for index, part in enumerate(parts)
        if index not in structure.divisor_per_term and index not in structure.switched_off
    ]
    divisor = written[0][1].divisor(parts)
    normalisers = [each for part in others for each in _summands(part, part.weight * divisor, origins)]
    return _is_divided(found, has_normaliser) or _is_multiplied(found, normalisers, origins) or not all_close(pieces)


def _summands(part: Part, weight: float, origins: Origins) -> list[Summand]:
    """What a part adds up. `weight` is that of its terms in the log-likelihood."""
    is_sum = kind(part.node) in ("Add", "Sub", "Rsub")
    found = []
    for inner in parts_of(part.node, origins.device, "Mean", down_to=origins.likelihoods) if is_sum else [part]:
        is_plain = not inner.learned_scale and not (is_sum and inner.uneven)
        least = _least_weight(inner.node, origins) if is_plain else None
        own, sign = (weight * inner.coefficient, part.sign * inner.sign) if is_sum else (weight, part.sign)
        slots = max(1, part.shape.numel())
        count = inner.count * part.count / slots if is_sum else part.count
        found.append(Summand(inner, own, least, min(1, inner.shape.numel() / slots), count, sign))
    return found


def _is_divided(found: list[Summand], has_normaliser: bool) -> bool:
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


def _is_multiplied(found: list[Summand], normalisers: list[Summand], origins: Origins) -> bool:
    """`normalisers` are the loss's other parts."""
    if _normalising_power([*found, *normalisers], origins) > 1 / _SLACK:
        return True
    if normalisers or all(is_error(summand.node) for summand in found):
        return False
    # The factor of a lone logarithm or cosine may be a Student's degrees of freedom or a concentration.
    is_whole = len(found) > 1 or kind(found[0].node) in _LOG_PROBABILITIES or found[0].node in origins.likelihoods
    return is_whole and all(_SLACK * each.weight * each.share > (each.least or 1) for each in found)


def _normalising_power(found: list[Summand], origins: Origins) -> float:
    """For one error with a learned scale and its normaliser, the power to which their density is raised. Else 0."""
    logs: Powers = defaultdict(float)
    errors = []
    for summand in found:
        powers = _powers(summand.node, origins) if kind(summand.node) != "Log" else {}
        for above, below in zip(summand.part.path, summand.part.path[1:], strict=False):
            if kind(above) in ("Mul", "Div"):  # A learned scale outside the mean.
                powers |= _powers(above, origins, skipped=below)
        if any(kind(node) in ("Sub", "Rsub", "MseLoss") and not exp for node, exp in powers):
            errors.append((powers, summand.terms))
            continue
        is_log = kind(summand.node) == "Log"
        for key, power in (_powers(inputs(summand.node)[0], origins) if is_log else {(summand.node, True): 1}).items():
            logs[key] += summand.sign * summand.weight * summand.terms * power
    if len(errors) != 1 or len(logs) != 1:
        return 0
    ((powers, count),), ((scale, total),) = errors, logs.items()
    residuals = [power * (1 + (kind(key[0]) == "MseLoss")) for key, power in powers.items() if key != scale]
    return -total * residuals[0] / (powers[scale] * count) if len(residuals) == 1 and powers.get(scale) and count else 0


def _powers(node: Node, origins: Origins, skipped: Node | None = None) -> Powers:
    name, below = kind(node), [child for child, _ in node.next_functions]
    if name == "Exp":
        parts = parts_of(below[0], origins.device, "Mean")
        return {(part.node, True): part.sign * part.coefficient for part in parts}
    known = {"Mul": (1, 1), "Div": (1, -1), "Sqrt": (0.5,), "Rsqrt": (-0.5,), "Reciprocal": (-1,), "Abs": (1,)}
    exponents: tuple = (1,) if name in RESHAPES else known.get(name, ())
    if name == "Pow" and isinstance(exponent := getattr(node, "_saved_exponent", None), int | float):
        exponents = (exponent,)
    powers: Powers = {} if exponents else {(node, False): 1}
    for child, exponent in zip(below, exponents, strict=False):
        for key, power in ({} if child in (None, skipped) else _powers(child, origins)).items():
            powers[key] = powers.get(key, 0) + exponent * power
    return powers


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
