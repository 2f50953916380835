"""A likelihood that scores a run must be the one that the run samples."""

from typing import Any

import torch
from torch import Tensor

from sgmcmc.compat import is_a
from sgmcmc.errors import SettingError
from sgmcmc.functional import eval_mode, refuse_stray_parameters
from sgmcmc.lightning.data.rows import Rows
from sgmcmc.lightning.loss.description import step_facts
from sgmcmc.lightning.loss.factors import apply_factors
from sgmcmc.lightning.loss.graph import RESHAPES, inputs, kind, parts_of
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.posterior.calls import OutputCall
from sgmcmc.posterior.route import Route
from sgmcmc.posterior.step.facts import StepFacts


def check_likelihood(trial: Trial, rows: Rows, likelihood: Any, reading: Reading | None, resident: bool) -> None:
    """With a `reading` of the module's own loss, the two are compared by gradient, since a loss may drop constants.

    Resident data have their targets checked later, all of them.
    """
    indices, module = rows.indices[: min(rows.batch_size, 16)], trial.module
    with eval_mode(module):
        try:
            with trial.running(0):
                output, targets = _scored(trial, rows, indices, likelihood, reading)
        except Exception:  # Then the validation data cannot be scored either, which is said when they are read.
            return
        if isinstance(output, Tensor) and output.grad_fn:
            _refuse_probabilities(output, likelihood)
            if reading and not reading.as_written:
                _compare(trial, rows, indices, reading, likelihood, output, targets)
        if not reading and isinstance(targets, Tensor) and not resident:
            likelihood.check(output, targets)
            refuse_stray_parameters(likelihood.nll(output, targets), module.parameters(), module, "loss", "")


def _scored(trial: Trial, rows: Rows, indices: list[int], likelihood: Any, reading: Reading | None) -> tuple[Any, Any]:
    """The output and the targets that the likelihood will be given."""
    facts = step_facts(reading) or StepFacts()
    if facts.prepares is False:
        features, targets = trial.batch(rows, indices)
        return OutputCall(trial.module, likelihood, features, place=facts.scored_output).taken(), targets
    batch = rows.collate(rows.load(indices))
    sampled = [name for name, parameter in trial.module.named_parameters() if parameter.requires_grad]
    call: Any = Route(trial.module, batch, "score", likelihood, facts, sampled).calls(batch)[0]
    return call.taken(), call.given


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
    structure = reading.known_structure(parts)
    if structure is None or len(structure.heads) != 1 or structure.heads[0].copies > 1:
        return
    divisor = structure.heads[0].divisor(parts)
    loss = loss * apply_factors(parts, [divisor * (index not in structure.penalties) for index in range(len(parts))])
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
