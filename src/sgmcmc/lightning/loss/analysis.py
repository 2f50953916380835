"""Sorting the parts of a loss into likelihood terms, their normalisers and penalties, and the terms into heads."""

import torch
from torch import Tensor

from sgmcmc.lightning.loss.densities import seems_scaled
from sgmcmc.lightning.loss.divisors import split_factors
from sgmcmc.lightning.loss.faults import HEADS, OUTPUT_PENALTY, PENALTY, UNCOUNTABLE, faults_of
from sgmcmc.lightning.loss.graph import Part, kind
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.structure import Head, OwnFactor, Structure, all_close
from sgmcmc.lightning.loss.terms import is_from_batch, is_likelihood, is_normaliser, target_ids

_OTHER_DATA = (
    "The training loss is a mean over data that do not come from the batch, so they cannot be counted. "
    "Pass their number as Sampler(num_data=)."
)


def find_structure(parts: list[Part], origins: Origins, rows: int) -> Structure:
    """`origins` watched the step that made this loss from so many `rows`."""
    from_batch = [index for index, part in enumerate(parts) if is_from_batch(part, origins)]
    if not from_batch or not any(part.weight or not part.count for part in parts):  # A density, or no likelihood.
        is_mean = any(part.averaged > 1 and part.weight for part in parts)
        return Structure(countable=False, ambiguity=_OTHER_DATA if is_mean else "")
    structure, targets = Structure(), {index: target_ids(parts[index], origins) for index in from_batch}
    known = [index for index in from_batch if is_likelihood(parts[index], origins)]
    # With no target anywhere, it is a density of the inputs themselves, such as a flow's.
    scored = [index for index in from_batch if targets[index] is not None or index in known] or from_batch
    groups = _sharing_targets({index: targets[index] for index in scored if parts[index].count})
    structure.switched_off = [
        index
        for index, part in enumerate(parts)
        if part.count and not part.weight and (index not in scored or [index] in groups)
    ]
    # In exp(z).mean() − (y * z).mean(), y is the target of one density, and no weight on the second half.
    halves = {index: parts[index] for index in scored if targets[index] is None and index not in known}
    added = [half.coefficient for half in halves.values() if half.sign > 0]
    structure.weighted_by_targets = [i for i, half in halves.items() if half.sign < 0 and half.coefficient in added]

    written_out = any(targets[index] is None or index not in known for index in scored)
    for index, part in enumerate(parts):
        if index in structure.switched_off:
            continue
        if index in scored:
            structure.faults += faults_of(part, origins, len(parts) >= rows, index in structure.weighted_by_targets)
        elif written_out and is_normaliser(part, index in from_batch):
            continue
        elif index in from_batch:
            structure.faults.append(OUTPUT_PENALTY)
        else:
            structure.faults.append(PENALTY)
            structure.penalties.append(index)

    for group in groups:
        if group[0] not in structure.switched_off:
            own_factors = {index: split_factors(index, parts, scored, origins, rows, structure) for index in group}
            structure.heads.append(_head(own_factors, parts, targets, origins, structure))
    if not _weighs_heads_equally(structure, parts):
        structure.faults.append(HEADS)
    structure.scaled = seems_scaled(structure, parts, targets, origins)
    structure.faults = list(dict.fromkeys(structure.faults))
    structure.countable = UNCOUNTABLE.isdisjoint(structure.faults)
    return structure


def _weighs_heads_equally(structure: Structure, parts: list[Part]) -> bool:
    """The heads' means have one coefficient, or all their terms have one divisor."""

    def coefficient(head: Head) -> float:
        on_mean = {i: parts[i].weight * parts[i].count * structure.divisor_per_term[i] for i in head.uses}
        return sum(weight / head.own_factors[i].of(parts[i]) for i, weight in on_mean.items() if weight)

    heads = structure.heads
    return all_close(list(map(coefficient, heads))) or all_close([head.divisor(parts) for head in heads])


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
    own_factors: dict[int, OwnFactor],
    parts: list[Part],
    targets: dict[int, Tensor | None],
    origins: Origins,
    structure: Structure,
) -> Head:
    """Copies of a target, such as mixup and augmentation make, count once together."""
    uses, distinct = {}, set()
    for index in own_factors:
        ids = targets[index]
        counts = torch.ones(1) if ids is None or not len(ids) else ids.unique(return_counts=True)[1]
        uses[index] = int(counts[0])
        distinct.add(len(counts))
        if counts.diff().any() or len(distinct) > 1:
            structure.faults.append("uses some of its targets more often than others")
    kinds = {kind(parts[index].node) for index in own_factors}
    alike = len(kinds) == 1 and all_close([factor.of(parts[index]) for index, factor in own_factors.items()])
    return Head(
        own_factors, uses, pooled=not (alike or all(is_likelihood(parts[index], origins) for index in own_factors))
    )
