"""The ways in which a loss can fail to be a negative log-likelihood. Each text follows "The training loss"."""

import math

import torch
from torch import Tensor

from sgmcmc.errors import SettingError
from sgmcmc.lightning.loss.graph import LEVEL, LOGS, NEGATIVE_LOGS, Part, inputs, is_log_probability, kind, parts_of
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.terms import is_likelihood

WEIGHTS = "weights its terms unequally (class weights, pos_weight, a weight for each row or a mean within each row)"
CONTRASTIVE = "has targets that are not data, as a contrastive loss has"
HEADS = "weights its heads unequally"
NO_SUM = "is not a sum or a mean of terms (a Dice loss or a root mean square is not)"
BATCH_SCALE = "is scaled by a number that is computed from the batch"
PENALTY = "has a penalty on the parameters"
OUTPUT_PENALTY = "has a penalty on the network's outputs"
UNCOUNTABLE = {CONTRASTIVE, NO_SUM, BATCH_SCALE}  # With these, the loss depends on which rows share a batch.


def faults_of(part: Part, origins: Origins, one_for_each_row: bool, weighted_by_targets: bool) -> list[str]:
    """With `one_for_each_row`, the loss has enough parts for this one to be a single datum's term."""
    name, below = kind(part.node), inputs(part.node)
    known = is_likelihood(part, origins)
    modulated = name in ("Pow", "Topk", "Sort", "Clamp", "Exp") or (name == "Mul" and len(below) > 1)
    of_logs = any(is_log_probability(node) or node in origins.likelihoods for node in below)
    of_logs |= name == "Mul" and {"Pow", "Log"} <= {kind(inner) for n in below for inner in (n, *inputs(n))}
    # A weight that all terms share is fine if it comes from a count, as in loss * mask / mask.sum() or / mask.mean().
    levels = [factor.value * part.count for factor in part.factors if factor.depth == LEVEL]
    counted = all(math.isclose(x, round(x) if x < part.count else part.shape.numel(), rel_tol=1e-3) for x in levels)
    labels, uneven = part.soft_labels, part.uneven and not weighted_by_targets
    if part.counts is not None and part.counts.count_nonzero(-1).max() == 1:
        uneven |= not origins.is_given(part.counts)  # One-hot labels that the step has weighted.
    if (ones_and_zeros := _written_out_labels(part, origins)) is not None:
        labels, total = ones_and_zeros[0], ones_and_zeros.sum(0)
        uneven |= bool(total.max() > 1.01 * total.min() and not ones_and_zeros.prod(0).any())
    found = {
        WEIGHTS: uneven or (known and not counted),
        HEADS: (known and part.learned_scale) or (name in NEGATIVE_LOGS and part.sign < 0),
        "weights each term by how well it is predicted, as a focal loss does": modulated and of_logs and not known,
        "smooths its labels": _is_smoothed(part, labels, origins),
        CONTRASTIVE: not origins.made_up.isdisjoint(part.path),
        NO_SUM: not (part.reduction or one_for_each_row),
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


def refusal(faults: list[str]) -> SettingError:
    if faults == [OUTPUT_PENALTY]:
        return SettingError(
            f"The training loss {OUTPUT_PENALTY}, or a part that scores no target, so it is no negative "
            "log-likelihood. If that part belongs to the model, as the KL term of a VAE's ELBO does, keep it and "
            "pass Sampler(generalised=True) to sample the loss as it is. If it only regularises, leave it out."
        )
    cure = "Return the mean of the negative log-likelihoods alone"
    if CONTRASTIVE in faults:
        cure += ", and check that outputs and targets have one shape: [B, 1] against [B] compares every pair of rows"
    if PENALTY in faults:
        cure += ": for a penalty c·‖w‖², pass prior=Gaussian(std=(2 * c * N) ** -0.5)"
    return SettingError(
        f"The training loss {' and '.join(faults)}, so it is no negative log-likelihood and would change the "
        f"posterior. {cure}. Or pass Sampler(generalised=True) to sample the loss as it is"
        f"{', with the penalty as the only prior' * (PENALTY in faults)}."
    )
