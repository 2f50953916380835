"""A likelihood that scores a run must be the one that the run samples."""

from typing import Any

import torch
from torch import Tensor

from sgmcmc.errors import SettingError
from sgmcmc.flavours import is_a
from sgmcmc.functional import refuse_stray_parameters
from sgmcmc.lightning.loss.graph import RESHAPES, inputs, kind, parts_of
from sgmcmc.lightning.loss.reading import Reading, apply_factors
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.lightning.rows import Rows


def check_likelihood(trial: Trial, rows: Rows, likelihood: Any, reading: Reading | None, resident: bool) -> None:
    """With a `reading` of the module's own loss, the two are compared by gradient, since a loss may drop constants.

    Resident data have their targets checked later, all of them.
    """
    indices, training = rows.indices[: min(rows.batch_size, 16)], [layer.training for layer in trial.module.modules()]
    trial.module.eval()
    try:
        try:
            with trial.running(0):
                features, targets = trial.batch(rows, indices)
                output = trial.module(features)
        except Exception:  # Batches that are not (input, target) are not scored.
            return
        if isinstance(output, Tensor) and output.grad_fn:
            _refuse_probabilities(output, likelihood)
            if reading and not reading.as_written:
                _compare(trial, rows, indices, reading, likelihood, output, targets)
        if not reading and isinstance(targets, Tensor) and not resident:
            likelihood.check(output, targets)
            refuse_stray_parameters(
                likelihood.nll(output, targets), trial.module.parameters(), trial.module, "loss", ""
            )
    finally:
        for layer, mode in zip(trial.module.modules(), training, strict=True):
            layer.training = mode


def _refuse_probabilities(output: Tensor, likelihood: Any) -> None:
    last = kind(inputs(output.grad_fn)[0] if kind(output.grad_fn) in RESHAPES else output.grad_fn)
    if last in ("Softmax", "Sigmoid") and is_a(likelihood, "Categorical", "Bernoulli"):
        raise SettingError(
            f"The network ends in a {last.lower()}, but {type(likelihood).__name__}() takes logits and would apply "
            f"another, so it does not reproduce the training loss of probabilities. Remove the {last.lower()} from "
            "forward."
        )


def _compare(
    trial: Trial, rows: Rows, indices: list[int], reading: Reading, likelihood: Any, output: Tensor, targets: Any
) -> None:
    loss, again = (trial.loss(rows, indices, seed) for seed in range(2))
    if loss is None or again is None or not torch.allclose(loss, again):
        return  # The step augments its batch at random, so the likelihood is not given the same inputs.
    parts = parts_of(loss.grad_fn, loss.device)
    rule = reading.known_rule(parts)
    if rule is None or len(rule.heads) != 1 or rule.heads[0].copies > 1:
        return
    divisor = rule.heads[0].divisor(parts)
    loss = loss * apply_factors(parts, [divisor * (index not in rule.penalties) for index in range(len(parts))])
    try:
        scored = likelihood.nll(output, targets).sum()
    except (RuntimeError, IndexError, ValueError) as error:
        cause = f"it cannot take forward's output and the targets ({error})"
    else:
        parameters = [parameter for parameter in trial.module.parameters() if parameter.requires_grad]
        own, given = (torch.autograd.grad(value, parameters, allow_unused=True) for value in (loss, scored))
        # A parameter that only the loss has, such as a noise level, cannot be compared.
        pairs = [(a.to_dense(), b.to_dense()) for a, b in zip(own, given, strict=True) if None not in (a, b)]
        size = sum(a.square().sum().item() for a, _ in pairs)
        gap = sum((a - b).square().sum().item() for a, b in pairs)
        if not gap > 0.02**2 * size + 1e-10:
            return
        cause = f"their gradients differ by {100 * (gap / max(size, 1e-30)) ** 0.5:.3g} %"
    raise SettingError(
        f"likelihood={likelihood!r} does not reproduce the training loss: {cause}. Its scores would be those of "
        "another model. Let forward return what the likelihood takes (logits, or the mean), with the loss's own noise "
        "level; or leave likelihood= out."
    )
