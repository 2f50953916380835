"""What each part of a loss is: likelihood terms, their normaliser or a penalty; and what the terms were divided by."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgmcmc.errors import SettingError
from sgmcmc.lightning.loss.densities import is_error, is_multiplied, is_scaled, summands
from sgmcmc.lightning.loss.graph import (
    LEVEL,
    LOGS,
    NEGATIVE_LOGS,
    SIZES,
    Factor,
    Part,
    inputs,
    is_log_probability,
    is_whole,
    kind,
    parts_of,
)
from sgmcmc.lightning.loss.identities import is_id
from sgmcmc.lightning.loss.origins import Origins

WEIGHTS = "weights its terms unequally (class weights, pos_weight, a weight for each row or a mean within each row)"
CONTRASTIVE = "has targets that are not data, as a contrastive loss has"
HEADS = "weights its heads unequally"
NO_SUM = "is not a sum or a mean of terms (a Dice loss or a root mean square is not)"
BATCH_SCALE = "is scaled by a number that is computed from the batch"
PENALTY = "has a penalty on the parameters"
OUTPUT_PENALTY = "has a penalty on the network's outputs"
_COINCIDENCE = (
    " If your divisor holds 2 * sigma**2 and only happens to equal the number of outputs, write that as a float and "
    "apart from the count: squares.sum() / len(y) / (2.0 * sigma**2)."
)


@dataclass
class Unit:
    """A term's weight in its own negative log-likelihood, such as 1 / (2σ²): a constant × the factors at `depths`."""

    depths: frozenset[int] = frozenset()
    constant: float = 1.0

    def of(self, part: Part) -> float:
        return self.constant * math.prod(factor.value for factor in part.factors if factor.depth in self.depths)


@dataclass
class Head:
    """The parts that share a set of targets, by their index."""

    units: dict[int, Unit]
    uses: dict[int, int]  # How often each part holds each target.
    pooled: bool  # The parts add up to one likelihood, where otherwise each is a copy of it.

    @property
    def copies(self) -> int:
        return sum(self.uses.values())

    def divisor(self, parts: list[Part]) -> float:
        """The head's loss times this is its negative log-likelihood, summed over the batch."""
        units = {index: unit.of(parts[index]) for index, unit in self.units.items()}
        weight = sum(
            self.uses[index] * parts[index].weight / (sum(units.values()) if self.pooled else unit)
            for index, unit in units.items()
            if unit
        )
        return 1 / weight if weight else 0.0

    def terms(self, parts: list[Part]) -> float:
        return sum(parts[index].count for index in self.uses) / self.copies


@dataclass
class Rule:
    """It holds for every batch whose loss is computed in the same way."""

    heads: list[Head] = field(default_factory=list)
    penalties: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # Why the loss is no likelihood, each as "it ...".
    spans: dict[int, float] = field(default_factory=dict)  # What each part of a head was divided by, for one term.
    countable: bool = True  # Otherwise a row counts as one term.
    doubt: str = ""  # Why the terms cannot be counted, unless the user gives their number.
    scaled: bool = False  # It writes out a density, with a factor that may be no part of it.
    silent: list[int] = field(default_factory=list)  # Parts that a factor of zero switches off.
    labelled: list[int] = field(default_factory=list)  # Parts whose weights are their targets.
    undivided: list[int] = field(default_factory=list)  # Sums for which no such count was seen.


def find_rule(parts: list[Part], origins: Origins, rows: int) -> Rule:
    rule = Rule()
    data = [index for index, part in enumerate(parts) if _is_from_batch(part, origins)]
    if not data or not any(part.weight or not part.count for part in parts):  # A density, or no likelihood at all.
        rule.countable = False
        if any(part.averaged > 1 and part.weight for part in parts):
            rule.doubt = (
                "The training loss is a mean over data that do not come from the batch, so they cannot be counted. "
                "Pass their number as Sampler(num_data=)."
            )
        return rule
    targets = {index: _targets(parts[index], origins) for index in data}
    scored = [index for index in data if targets[index] is not None or _is_likelihood(parts[index], origins)]
    scored = scored or data  # A density of the inputs themselves, such as a flow's.
    written_out = any(targets[index] is None or not _is_likelihood(parts[index], origins) for index in scored)
    groups = _sharing_targets({index: targets[index] for index in scored if parts[index].count})
    rule.silent = [index for index, part in enumerate(parts) if part.count and not part.weight]
    rule.silent = [index for index in rule.silent if index not in scored or [index] in groups]
    # Of exp(z).mean() − (y * z).mean(), neither half is a term that y could weight.
    halves = [index for index in scored if targets[index] is None and not _is_likelihood(parts[index], origins)]
    added = [parts[index].coefficient for index in halves if parts[index].sign > 0]
    rule.labelled = [index for index in halves if parts[index].sign < 0 and parts[index].coefficient in added]
    for index, part in enumerate(parts):
        if index in rule.silent:
            continue
        if index in scored:
            rule.faults += _faults(part, origins, whole=len(parts) >= rows, labelled=index in rule.labelled)
        elif not (written_out and _is_normaliser(part, index in data)):
            rule.faults.append(OUTPUT_PENALTY if index in data else PENALTY)
            rule.penalties += [index] * (index not in data)
    coefficients = []
    for group in groups:
        if group[0] not in rule.silent:
            units = {index: _count(index, parts, scored, origins, rows, rule) for index in group}
            rule.heads.append(_head(units, parts, targets, origins, rule))
            counted = {index: parts[index].weight * parts[index].count * rule.spans[index] for index in group}
            coefficients.append(sum(counted[i] / units[i].of(parts[i]) for i in group if counted[i]))
    if not (_all_close(coefficients) or _all_close([head.divisor(parts) for head in rule.heads])):
        rule.faults.append(HEADS)
    rule.scaled = _is_scaled(rule, parts, targets, origins)
    rule.faults = list(dict.fromkeys(rule.faults))
    rule.countable = not {CONTRASTIVE, NO_SUM, BATCH_SCALE} & set(rule.faults)
    return rule


def _is_scaled(rule: Rule, parts: list[Part], targets: dict[int, Tensor | None], origins: Origins) -> bool:
    heads = [head for head in rule.heads if head.pooled or head.copies == 1]
    written = [(i, head) for head in heads for i in head.uses if not _is_likelihood(parts[i], origins)]
    found = [each for i, head in written for each in summands(parts[i], head.units[i].of(parts[i]), origins)]
    # Parts with no target are pieces of one density, which must keep their proportions.
    pieces = [head.divisor(parts) for i, head in written if targets[i] is None and not is_error(parts[i].node)]
    has_normaliser = len(rule.spans) + len(rule.silent) < len(parts)
    if not found:
        return False
    others = [part for index, part in enumerate(parts) if index not in rule.spans and index not in rule.silent]
    divisor = written[0][1].divisor(parts)
    normalisers = [each for part in others for each in summands(part, part.weight * divisor, origins)]
    return is_scaled(found, has_normaliser) or is_multiplied(found, normalisers, origins) or not _all_close(pieces)


def _count(index: int, parts: list[Part], scored: list[int], origins: Origins, rows: int, rule: Rule) -> Unit:
    """Tell a part's counts from the factors that belong to its likelihood."""
    part = parts[index]
    divisor, rest = _divisor(part, [parts[other] for other in scored], origins, rows, rule)
    rule.spans[index] = divisor / part.count
    rule.undivided += [index] * (part.reduction == "Sum" and len(rest) == len(part.factors))
    if is_error(part.node) and not rest and not part.learned_scale:
        summed = any(kind(node) == "Sum" for node in part.path) or part.reduction == "Sum"
        raise SettingError(
            "The training loss is a bare mean squared or absolute error, which implies a noise level that nobody "
            "chose. Return the negative log-likelihood: mse / (2 * sigma**2) for a known noise sd sigma. "
            "Or use BayesianModule(network, Normal()), which samples sigma too." + _COINCIDENCE * summed
        )
    written = Unit(frozenset(factor.depth for factor in rest))
    if known := _unit(part, origins):
        return written if _are_proportions(part.soft_labels, trials=written.of(part)) else known
    separate = math.isclose(written.of(part), part.weight * divisor, rel_tol=1e-3)
    if separate and any(origins.depends_on_batch(factor.source) for factor in rest) and rows > 1:
        rule.faults.append(BATCH_SCALE)
    return written if separate else Unit(constant=part.weight * divisor)


def _are_proportions(labels: Tensor | None, trials: float) -> bool:
    """As in 10 * bce(z, successes / 10), where the factor belongs to the likelihood."""
    return labels is not None and trials > 1.5 and not is_whole(labels.float()) and is_whole(labels.float() * trials)


def _own_path(part: Part) -> tuple:
    return part.path[part.path.index(part.branch[0]) + 1 :] if part.branch else part.path


def _is_from_batch(part: Part, origins: Origins) -> bool:
    nodes = [*_own_path(part), *origins.likelihoods.intersection(part.path)]
    return not origins.from_batch.isdisjoint(nodes)


def _is_likelihood(part: Part, origins: Origins) -> bool:
    return _unit(part, origins) is not None


def _unit(part: Part, origins: Origins) -> Unit | None:
    """None for a density that is written out, to which any factor may belong."""
    picked = kind(part.node) in ("Gather", "Index") and any(map(is_log_probability, inputs(part.node)))
    if picked or kind(part.node) in (*NEGATIVE_LOGS, "LogSoftmax"):
        return Unit()
    start = next((depth for depth, node in enumerate(part.path) if node in origins.likelihoods), None)
    return None if start is None else Unit(frozenset(range(start, len(part.path))))


def _is_normaliser(part: Part, from_batch: bool) -> bool:
    """Such as log σ beside mse / (2σ²). It has a weight of 1/2, 1 or so, where a penalty has a small one."""
    name = kind(part.node)
    shaped = name not in (*SIZES, "Mul") if from_batch else name in ("Log", "AccumulateGrad")
    halves = 2 * part.weight * part.count
    return shaped and not part.uneven and halves > 0.99 and math.isclose(halves, round(halves), rel_tol=1e-4)


def _faults(part: Part, origins: Origins, whole: bool, labelled: bool) -> list[str]:
    """`whole` is whether a single number can be one datum's term."""
    name, below = kind(part.node), inputs(part.node)
    known = _is_likelihood(part, origins)
    reshaped = name in ("Pow", "Topk", "Sort", "Clamp", "Exp") or (name == "Mul" and len(below) > 1)
    of_logs = any(is_log_probability(node) or node in origins.likelihoods for node in below)
    of_logs |= name == "Mul" and {"Pow", "Log"} <= {kind(inner) for n in below for inner in (n, *inputs(n))}
    # One level for all terms passes if it comes of a count, as in (loss * mask / mask.sum()).sum() or / mask.mean().
    levels = [factor.value * part.count for factor in part.factors if factor.depth == LEVEL]
    counted = all(math.isclose(x, round(x) if x < part.count else part.shape.numel(), rel_tol=1e-3) for x in levels)
    labels, uneven = part.soft_labels, part.uneven and not labelled
    if part.counts is not None and part.counts.count_nonzero(-1).max() == 1:
        uneven |= not origins.is_given(part.counts)  # One-hot labels that the step has weighted.
    if (ones_and_zeros := _written_out_labels(part, origins)) is not None:
        labels, total = ones_and_zeros[0], ones_and_zeros.sum(0)
        uneven |= bool(total.max() > 1.01 * total.min() and not ones_and_zeros.prod(0).any())
    found = {
        WEIGHTS: uneven or (known and not counted),
        HEADS: (known and part.learned_scale) or (name in NEGATIVE_LOGS and part.sign < 0),
        "weights each term by how well it is predicted, as a focal loss does": reshaped and of_logs and not known,
        "smooths its labels": _is_smoothed(part, labels, origins),
        CONTRASTIVE: not origins.made_up.isdisjoint(part.path),
        NO_SUM: not (part.reduction or whole),
    }
    return [fault for fault, present in found.items() if present]


def _written_out_labels(part: Part, origins: Origins) -> Tensor | None:
    """The a and b of a·log(p) + b·log(1 − p)."""
    if kind(part.node) not in ("Add", "Sub"):
        return None
    halves = [half for node in inputs(part.node) for half in parts_of(node, origins.device, "Mean")]
    weights = [
        half.weights.flatten() * math.prod(factor.value for factor in half.factors if factor.depth != LEVEL)
        for half in halves
        if half.weights is not None and kind(half.node) in LOGS
    ]
    return torch.stack(weights) if len(halves) == len(weights) == 2 and len(weights[0]) == len(weights[1]) else None


def _is_smoothed(part: Part, labels: Tensor | None, origins: Origins) -> bool:
    """The labels take two values, neither is 1, and the batch did not hold them so."""
    if labels is None or not part.count or part.counts is not None:
        return False
    if kind(part.node) == "LogSoftmax":
        labels = labels[labels.sum(-1) > 0][:256]
        labels = labels / labels.sum(-1, keepdim=True)
    low, high = labels.min().item(), labels.max().item()
    if high > 0.9999 or not high or ((labels > low + 1e-6) & (labels < high - 1e-6)).any():
        return False
    return not any(
        tensor.is_floating_point() and tensor.numel() >= labels.numel() and ((tensor - high).abs() < 1e-6).any()
        for tensor in origins.data
    ) or (low == high and kind(part.node) == "LogSoftmax")


def _divisor(part: Part, scored: list[Part], origins: Origins, rows: int, rule: Rule) -> tuple[float, list[Factor]]:
    """The counts that the terms were divided by, and the factors that are no counts."""
    rest, divisor = list(part.factors), part.averaged

    def take(*sizes: float, among: list[Factor] = rest) -> bool:
        nonlocal divisor
        for size in sizes:
            for place, factor in enumerate(rest):
                if math.isclose(factor.value * size, 1, rel_tol=1e-4) and any(factor is other for other in among):
                    divisor *= size
                    del rest[place]
                    return True
        return False

    slots = part.shape.numel()
    if part.reduction == "Sum":
        leading = [part.shape[:axis].numel() for axis in range(1, len(part.shape))]
        if not take(part.count / divisor, slots / divisor, *part.mask_sizes, *origins.totals, rows, *leading):
            # The count is mixed with a constant, as in sum / (2 * sigma**2 * len(y)).
            if total := next(filter(None, (origins.total_in(factor.source) for factor in rest)), None):
                divisor *= total
            else:
                divisor *= slots / divisor if slots in origins.sizes_asked else rows
    if (left := round(slots / divisor)) > 2:  # A 2 belongs to the Gaussian.
        taken = take(left, among=[factor for factor in rest if _is_whole_number(factor.source)])
        if taken and is_error(part.node) and [factor.value for factor in rest] == [0.5]:
            rule.doubt = (
                f"The training loss divides half a sum of squares by {left}, which may be the number of outputs or "
                f"the noise variance. For the first, take .mean() over all outputs; for the second, write {left}.0."
            )
    averaged = all(any(math.isclose(f.value * len(scored), 1, rel_tol=1e-4) for f in p.factors) for p in scored)
    # Half of a square, with no other factor, is a Gaussian and no average of two heads.
    lone_square = len(rest) == 1 and kind(part.node) in ("Pow", "MseLoss", "Mul")
    if (
        len(scored) > 1
        and averaged
        and (not lone_square or (is_error(part.node) and part.path[rest[0].depth] not in _own_path(part)))
    ):
        take(len(scored))
    return divisor, rest


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, Tensor) and not value.is_floating_point())


def _targets(part: Part, origins: Origins) -> Tensor | None:
    """The id of each term's target."""
    own = _own_path(part)
    known = [node for node in part.path if node in origins.likelihoods and node in origins.targets]
    # Below a one-hot product there are predictions only, and the labels are the weights.
    candidates = [part.node, *known[:1], *(reversed(own) if kind(part.node) == "LogSoftmax" else [])]
    ids = next((origins.targets[node] for node in candidates if node in origins.targets), None)
    if ids is None:
        return None
    ids = ids.flatten()
    if part.weights is not None and part.weights.numel() == len(ids):
        ids = ids[part.weights.flatten().to(ids.device) != 0]
    return ids[is_id(ids)].cpu()


def _sharing_targets(targets: dict[int, Tensor | None]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}  # By their first member.
    owners: dict[int, int] = {}
    for index, ids in targets.items():
        keys = [] if ids is None or len(targets) == 1 else ids.unique().tolist()
        first = next((owners[key] for key in keys if key in owners), index)
        owners |= dict.fromkeys(keys, first)
        groups.setdefault(first, []).append(index)
    return list(groups.values())


def _head(
    units: dict[int, Unit], parts: list[Part], targets: dict[int, Tensor | None], origins: Origins, rule: Rule
) -> Head:
    """Copies of a target, such as mixup and augmentation make, count once together."""
    uses, distinct = {}, set()
    for index in units:
        ids = targets[index]
        counts = torch.ones(1) if ids is None or not len(ids) else ids.unique(return_counts=True)[1]
        uses[index] = int(counts[0])
        distinct.add(len(counts))
        if counts.diff().any() or len(distinct) > 1:
            rule.faults.append("uses some of its targets more often than others")
    kinds = {kind(parts[index].node) for index in units}
    alike = len(kinds) == 1 and _all_close([unit.of(parts[index]) for index, unit in units.items()])
    return Head(units, uses, pooled=not (alike or all(_is_likelihood(parts[index], origins) for index in units)))


def _all_close(values: list[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-3) for value in values)
