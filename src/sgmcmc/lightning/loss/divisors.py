"""Telling the counts that a loss divides by from the factors that belong to its likelihood, such as 1 / (2σ²)."""

import math

from torch import Tensor

from sgmcmc.errors import SettingError
from sgmcmc.lightning.loss.densities import is_error
from sgmcmc.lightning.loss.faults import BATCH_SCALE
from sgmcmc.lightning.loss.graph import Factor, Part, is_whole, kind
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.structure import OwnFactor, Structure
from sgmcmc.lightning.loss.terms import known_factor, own_path

_COINCIDENCE = (
    " If your divisor holds 2 * sigma**2 and only happens to equal the number of outputs, write that as a float and "
    "apart from the count: squares.sum() / len(y) / (2.0 * sigma**2)."
)


def split_factors(
    index: int, parts: list[Part], scored: list[int], origins: Origins, rows: int, structure: Structure
) -> OwnFactor:
    """Returns the factor that belongs to a part's likelihood, and notes the rest in `structure`."""
    part = parts[index]
    divisor, rest = _divisor(part, [parts[other] for other in scored], origins, rows, structure)
    structure.divisor_per_term[index] = divisor / part.count
    structure.undivided += [index] * (part.reduction == "Sum" and len(rest) == len(part.factors))
    if is_error(part.node) and not rest and not part.learned_scale:
        summed = any(kind(node) == "Sum" for node in part.path) or part.reduction == "Sum"
        raise SettingError(
            "The training loss is a bare mean squared or absolute error, which implies a noise level that nobody "
            "chose. Return the negative log-likelihood: mse / (2 * sigma**2) for a known noise sd sigma. "
            "Or use BayesianModule(network, Normal()), which samples sigma too." + _COINCIDENCE * summed
        )
    written = OwnFactor(frozenset(factor.depth for factor in rest))
    if known := known_factor(part, origins):
        return written if _are_proportions(part.soft_labels, trials=written.of(part)) else known
    separate = math.isclose(written.of(part), part.weight * divisor, rel_tol=1e-3)
    if separate and any(origins.depends_on_batch(factor.source) for factor in rest) and rows > 1:
        structure.faults.append(BATCH_SCALE)
    return written if separate else OwnFactor(constant=part.weight * divisor)


def _are_proportions(labels: Tensor | None, trials: float) -> bool:
    """As in 10 * bce(z, successes / 10), where the factor belongs to the likelihood."""
    return labels is not None and trials > 1.5 and not is_whole(labels.float()) and is_whole(labels.float() * trials)


def _divisor(
    part: Part, scored: list[Part], origins: Origins, rows: int, structure: Structure
) -> tuple[float, list[Factor]]:
    """The counts that the terms were divided by, and the factors that are no counts."""
    rest, divisor = list(part.factors), part.averaged

    def take(*sizes: float, among: list[Factor] = rest) -> bool:
        """Move the first factor that is one over any of these sizes into the divisor."""
        nonlocal divisor
        for size in sizes:
            for place, factor in enumerate(rest):
                if math.isclose(factor.value * size, 1, rel_tol=1e-4) and any(factor is other for other in among):
                    divisor *= size
                    del rest[place]
                    return True
        return False

    elements = part.shape.numel()  # Masked ones too.
    if part.reduction == "Sum":
        leading = [part.shape[:axis].numel() for axis in range(1, len(part.shape))]
        if not take(part.count / divisor, elements / divisor, *part.mask_sizes, *origins.totals, rows, *leading):
            # The count is mixed with a constant, as in sum / (2 * sigma**2 * len(y)).
            if total := next(filter(None, (origins.total_in(factor.source) for factor in rest)), None):
                divisor *= total
            else:
                divisor *= elements / divisor if elements in origins.sizes_asked else rows
    if (left := round(elements / divisor)) > 2:  # A further division by the outputs. A 2 is the Gaussian's.
        taken = take(left, among=[factor for factor in rest if _is_whole_number(factor.source)])
        if taken and is_error(part.node) and [factor.value for factor in rest] == [0.5]:
            structure.ambiguity = (
                f"The training loss divides half a sum of squares by {left}, which may be the number of outputs or "
                f"the noise variance. For the first, take .mean() over all outputs; for the second, write {left}.0."
            )
    averaged = all(any(math.isclose(f.value * len(scored), 1, rel_tol=1e-4) for f in p.factors) for p in scored)
    # Half of a square, with no other factor, is a Gaussian and no average of two heads.
    lone_square = len(rest) == 1 and kind(part.node) in ("Pow", "MseLoss", "Mul")
    outside_the_error = lone_square and is_error(part.node) and part.path[rest[0].depth] not in own_path(part)
    if len(scored) > 1 and averaged and (not lone_square or outside_the_error):
        take(len(scored))
    return divisor, rest


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, Tensor) and not value.is_floating_point())
