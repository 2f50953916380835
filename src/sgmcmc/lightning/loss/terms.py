"""What one part of a loss is: a known log-likelihood or a normaliser; and which targets it scores."""

import math

from torch import Tensor

from sgmcmc.lightning.loss.graph import NEGATIVE_LOGS, SIZES, Part, inputs, is_log_probability, kind
from sgmcmc.lightning.loss.identities import is_id
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.structure import OwnFactor


def own_path(part: Part) -> tuple:
    """The operations below the last fork, which no other part shares."""
    return part.path[part.path.index(part.branch[0]) + 1 :] if part.branch else part.path


def is_from_batch(part: Part, origins: Origins) -> bool:
    nodes = [*own_path(part), *origins.likelihoods.intersection(part.path)]
    return not origins.from_batch.isdisjoint(nodes)


def is_likelihood(part: Part, origins: Origins) -> bool:
    """Whether torch computed it as a log-likelihood, where otherwise the user has written a density out."""
    return known_factor(part, origins) is not None


def known_factor(part: Part, origins: Origins) -> OwnFactor | None:
    """None for a density that is written out, to which any factor may belong."""
    picked = kind(part.node) in ("Gather", "Index") and any(map(is_log_probability, inputs(part.node)))
    if picked or kind(part.node) in (*NEGATIVE_LOGS, "LogSoftmax"):
        return OwnFactor()
    start = next((depth for depth, node in enumerate(part.path) if node in origins.likelihoods), None)
    return None if start is None else OwnFactor(frozenset(range(start, len(part.path))))


def is_normaliser(part: Part, from_batch: bool) -> bool:
    """Such as log σ beside mse / (2σ²). It has a weight of 1/2, 1 or so, where a penalty has a small one."""
    name = kind(part.node)
    shaped = name not in (*SIZES, "Mul") if from_batch else name in ("Log", "AccumulateGrad")
    halves = 2 * part.weight * part.count
    return shaped and not part.uneven and halves > 0.99 and math.isclose(halves, round(halves), rel_tol=1e-4)


def target_ids(part: Part, origins: Origins) -> Tensor | None:
    """The id of each term's target."""
    own = own_path(part)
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
