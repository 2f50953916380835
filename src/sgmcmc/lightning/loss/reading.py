"""N, and the factors that make each batch's gradient an unbiased one of all the likelihood terms."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.rows import Rows, rows_of_batch
from sgmcmc.lightning.loss.graph import MEAN, Node, Part, kind, parts_of
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.rule import CONTRASTIVE, OUTPUT_PENALTY, PENALTY, WEIGHTS, Rule, find_rule
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.sampling.settings import Settings

SURVEY_WORK = 2**33  # Parameters × numbers in the rows from which N is estimated; beyond 512 rows, a 128th of it.
ATTEMPTS = 32  # To meet again a branch that training_step takes at random.


class Reading:
    """What a few trial steps show of a loss. `size` is the number of rows in the training set."""

    def __init__(self, trial: Trial, rows: Rows, size: int, settings: Settings) -> None:
        self.trial, self.rows, self.size, self.settings = trial, rows, size, settings
        self.faults: list[str] = []
        self._factors: dict[tuple | None, float] = {}
        self._rules: dict[tuple, Rule] = {}
        batches = [rows.indices[at : at + rows.batch_size] for at in range(0, len(rows.indices), rows.batch_size)]
        traced = (self._trace(rows, batch, seed) for seed, batch in enumerate(batches[:ATTEMPTS]))
        first = next((found for found in traced if found and (found[1].heads or not found[1].countable)), None)
        if first is None:
            raise ValueError("it returned no loss with a gradient and a term")
        parts, self.rule, count = first
        if self.rule.doubt and not settings.num_data:
            raise SettingError(self.rule.doubt)
        self._check_growth(rows, self.rule)
        self._refuse_faults(self.rule.faults)
        if self.rule.scaled and not (settings.num_data or settings.generalised):
            raise SettingError(
                "The training loss writes out a density that seems to be scaled by a constant, as a loss per "
                "dimension, in bits or without a Gaussian's 1/2 is, which would temper the posterior. Return the mean "
                "over rows of −log p itself. Or keep the loss and pass Sampler(num_data=N), where N × the loss is "
                f"−log p of all the data: {size:,} × the dimension for a loss per dimension. If the factor belongs to "
                f"the density, as a number of trials does, N is the number of terms: {size:,} with one for each row."
            )
        seen = [(_sizes(parts, self.rule), count)]
        if self.rule.countable and not settings.num_data:
            seen = self._survey(rows) or seen
        counted = sum(count for _, count in seen)
        self.terms, divisor, written, self._mean_denominator = (
            sum(sizes[which] for sizes, _ in seen) / counted for which in range(4)
        )
        self.steady = all(math.isclose(sizes[1] / count, divisor, rel_tol=1e-6) for sizes, count in seen)
        self._per_row = (1 if not self.rule.countable else written if self.as_written else divisor) or 1
        self.num_data = settings.num_data or max(1, round(size * self._per_row))
        self.unscaled = bool(settings.num_data) or (
            self.steady and all(_is_one(factor) for factor in self.factors(parts, self.rule, count))
        )

    @property
    def as_written(self) -> bool:
        """Whether the loss is no likelihood, so that its terms keep the weights that they have."""
        return bool(set(self.faults) - {PENALTY})

    @cached_property
    def carries_state(self) -> bool:
        """Whether a batch's loss depends on the batch before it, other than through buffers, which each chain has."""
        module, rows = self.trial.module, self.rows
        batch, other = rows.indices[: rows.batch_size], rows.indices[-rows.batch_size :][::-1]
        stored = module.state_dict().keys()
        buffers = {
            name: b.clone() for name, b in module.named_buffers() if name in stored and b.layout == torch.strided
        }
        losses = []
        for indices in (other, batch, batch):
            for name, value in buffers.items():
                module.get_buffer(name).data = value.clone()
            loss = self.trial.loss(rows, indices)
            losses.append(math.nan if loss is None else loss.item())
        return abs(losses[1] - losses[2]) > 1e-5 * (1 + abs(losses[1]))

    @property
    def note(self) -> str:
        terms = f"{'' if self.steady else 'on average '}{self.terms:,.4g} term{'s' * (self.terms != 1)}"
        found = f"The loss has {terms} for each row" if self.rule.countable else "A row counts as one term"
        if (copies := max((head.copies for head in self.rule.heads), default=1)) > 1 and not self.as_written:
            found += f" ({copies} copies of a target count once)"
        if self.settings.num_data:
            found += ". U is the given num_data × the loss"
        else:
            written = self.as_written or not self.rule.countable
            found += f", in {self.size:,} rows. {'U is N × the loss' if written else 'Each term counts once'}"
        if self.faults:
            found += f". This posterior is a generalised one: the loss {' and '.join(self.faults)}"
        return f"{found}{', which is the prior' * (self.faults[-1:] == [PENALTY])}."

    def rescale(self, root: Node, loss: Tensor, batch: Any, count: int) -> float:
        """Hook the graph of a batch of `count` rows. Returns the factor that the caller must put on the whole loss."""
        is_plain = kind(root).startswith("NllLoss") and root._saved_weight is None and root._saved_reduction == MEAN
        # The commonest loss is all one operation, and its factor follows from how many targets that kept.
        key = (count, root._saved_total_weight.item()) if is_plain else None
        if key in self._factors:
            return self._factors[key]
        factor = apply_factors(*self.read(root, loss, batch, count))
        if key and factor:
            self._factors[key] = factor
        return factor

    def weighted(self, step: Callable[[], Tensor | None], batch: Any, count: int) -> Tensor | None:
        """The loss that `step` returns, with each part's factor in its value and not only in its gradient."""
        with _Results() as results:
            loss = step()
        if loss is None or not loss.grad_fn:
            return loss
        parts, factors = self.read(loss.grad_fn, loss, batch, count)
        common = max(factors)
        if not common:
            return loss.nan_to_num() * 0
        total = loss * common
        for (node, index), factor in _forks(parts, factors).items():
            if not _is_one(factor / common):
                edge = node.next_functions[index]
                value = results.by_edge.get(edge, getattr(edge[0], "variable", None))
                if value is None:
                    raise SettingError(
                        "The loss's heads need different factors, and their values cannot be told apart. Return the "
                        "sum of all the terms over the number of rows."
                    )
                (slope,) = torch.autograd.grad(loss, value, retain_graph=True)
                total = total + (factor - common) * (slope * value).sum()
        return total

    def read(self, root: Node, loss: Tensor, batch: Any, count: int) -> tuple[list[Part], list[float]]:
        """A batch's parts and their `factors`; or no parts and one factor for the whole."""
        if self.settings.num_data or not self.rule.countable:
            return [], [1.0]
        parts = parts_of(root, loss.device)
        if any(kind(part.node) == "CompiledFunction" for part in parts) and _signature(parts) not in self._rules:
            if not self.steady or len(self.rule.heads) > 1 or self.rule.penalties:
                raise SettingError(
                    "torch.compile hides how many terms each batch's loss has. Compile the network alone, and "
                    "compute the loss outside it."
                )
            return [], [self.size * self._per_row / self.num_data]
        rule = self._rule_for(parts, rows_of_batch(batch, count), list(range(count)), range(ATTEMPTS))
        if any(parts[index].uneven for head in rule.heads for index in head.uses if index not in rule.labelled):
            self._refuse_faults([WEIGHTS])
        if any(parts[index].weight for index in rule.silent):
            self._refuse_faults(["has a part that is switched on during the run"])
        return parts, self.factors(parts, rule, count)

    def factors(self, parts: list[Part], rule: Rule, count: int) -> list[float]:
        """With these, N × the loss is the batch's negative log-likelihood × the number of such batches."""
        if not (rule.countable and self._mean_denominator):
            return [1.0] * len(parts)
        if self.as_written:  # But divided by the whole data's count or total weight, and not by this batch's.
            divisors = [_denominator(parts, rule) * self._per_row / self._mean_denominator]
        else:
            divisors = [head.divisor(parts) for head in rule.heads] or [0.0]
        scale = self.size / (count * self.num_data)
        factors = [max(divisors) * scale] * len(parts)
        if len(divisors) > 1:
            for head, divisor in zip(rule.heads, divisors, strict=True):
                for index in head.uses:
                    factors[index] = divisor * scale
        for index in rule.penalties:
            factors[index] = 1.0
        return factors

    def known_rule(self, parts: list[Part]) -> Rule | None:
        return self._rules.get(_signature(parts))

    def _trace(self, rows: Rows, indices: list[int], seed: int) -> tuple[list[Part], Rule, int] | None:
        origins = Origins(self.trial.trainer.strategy.root_device)
        loss = self.trial.loss(rows, indices, seed, origins)
        if loss is None:
            return None
        parts = parts_of(loss.grad_fn, loss.device)
        rule = find_rule(parts, origins, len(indices))
        if all(part.count for part in parts):  # A part with no term shows too little.
            self._rules[_signature(parts)] = rule
        return parts, rule, len(indices)

    def _rule_for(self, parts: list[Part], rows: Rows, indices: list[int], seeds: range) -> Rule:
        signature = _signature(parts)
        if signature in self._rules:
            return self._rules[signature]
        for seed in seeds:
            found = self._trace(rows, indices, seed)
            if found and _signature(found[0]) == signature:
                self._refuse_faults(found[1].faults)
                return found[1]
        raise SettingError(
            "training_step computes its loss in a way that a trial of it does not repeat, so its terms cannot be "
            "counted. Return the mean of the terms, and pass their number as Sampler(num_data=)."
        )

    def _survey(self, rows: Rows) -> list[tuple[tuple[float, ...], int]]:
        """The same rows whatever the seed, the batch size or the machine, so that runs agree on N."""
        with seeded(0):
            numbers = sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree_leaves(rows.load(rows.indices[:1])))
        work = max(1, numbers * sum(parameter.numel() for parameter in self.trial.module.parameters()))
        indices, seen = rows.indices[: max(8, min(512, SURVEY_WORK // work), SURVEY_WORK // (128 * work))], []
        for seed, start in enumerate(range(0, len(indices), rows.batch_size)):
            batch = indices[start : start + rows.batch_size]
            if (parts := self._parts(rows, batch, seed)) is not None:
                seen.append((_sizes(parts, self._rule_for(parts, rows, batch, range(seed, seed + 1))), len(batch)))
        if len(seen) > 1 and len({sizes[1] for sizes, _ in seen}) == 1 and seen[-1][1] < seen[0][1]:
            seen.pop()  # The loss divides by the size of a full batch, so a short one would mislead.
        return seen if any(sizes[0] for sizes, _ in seen) else []

    def _parts(self, rows: Rows, indices: list[int], seed: int) -> list[Part] | None:
        try:
            loss = self.trial.loss(rows, indices, seed)
        except Exception:
            if len(indices) == rows.batch_size and not rows.transferred:
                raise
            return None  # The module takes batches of one size only.
        return None if loss is None else parts_of(loss.grad_fn, loss.device)

    def _check_growth(self, rows: Rows, rule: Rule) -> None:
        """Repeating a batch doubles its terms and halves their weights."""
        few = rows.indices[: max(2, min(rows.batch_size // 2, 4))]
        once, twice = self._parts(rows, few, 0), self._parts(rows, few * 2, 0)
        if not once or not twice or _signature(once) != _signature(twice) or self.known_rule(once) != rule:
            return
        for index in rule.spans:
            before, after = once[index], twice[index]
            if after.shape.numel() * after.classes > 3 * before.shape.numel() * before.classes > 0:
                # Pairs of rows, unless the step picks its terms at random.
                again = [self._parts(rows, few * copies, seed) or [] for seed in (1, 2) for copies in (1, 2)]
                shapes = [[part.shape for part in parts] for parts in (once, twice, *again)]
                if shapes == shapes[:2] * 3:
                    rule.faults, rule.countable = [CONTRASTIVE], False
            elif after.count > before.count > 0 and _is_summed(index, rule, before, after):
                raise SettingError(
                    "The training loss is summed over the batch, so lr would depend on the batch's size. "
                    "Return the mean over the batch (reduction='mean')."
                )

    def _refuse_faults(self, faults: list[str]) -> None:
        if not faults or self.settings.generalised:
            self.faults = sorted({*self.faults, *faults}, key=lambda fault: (fault == PENALTY, fault))
            return
        if faults == [OUTPUT_PENALTY]:
            raise SettingError(
                f"The training loss {OUTPUT_PENALTY}, or a part that scores no target, so it is no negative "
                "log-likelihood. If that part belongs to the model, as the KL term of a VAE's ELBO does, keep it and "
                "pass Sampler(generalised=True) to sample the loss as it is. If it only regularises, leave it out."
            )
        cure = "Return the mean of the negative log-likelihoods alone"
        if PENALTY in faults:
            cure += ": for a penalty c·‖w‖², pass prior=Gaussian(std=(2 * c * N) ** -0.5)"
        raise SettingError(
            f"The training loss {' and '.join(faults)}, so it is no negative log-likelihood and would change the "
            f"posterior. {cure}. Or pass Sampler(generalised=True) to sample the loss as it is"
            f"{', with the penalty as the only prior' * (PENALTY in faults)}."
        )


def apply_factors(parts: list[Part], factors: list[float]) -> float:
    """Hook the graph so that each part gets its factor, given that the whole loss gets the one returned."""
    common = max(factors)
    for (node, index), factor in _forks(parts, factors).items():
        if common and not _is_one(factor / common):
            node.register_hook(partial(_scale_input, index, factor / common))
    for part in parts:
        if not part.count:  # Its mean is 0 / 0.
            part.node.register_prehook(lambda gradients: tuple(map(torch.zeros_like, gradients)))
    return 1.0 if _is_one(common) else common


def _forks(parts: list[Part], factors: list[float]) -> dict[tuple[Node, int], float]:
    return {part.branch: factor for part, factor in zip(parts, factors, strict=False) if part.branch}


class _Results(TorchFunctionMode):
    """Each tensor that is computed, by its place in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.by_edge: dict[tuple[Node, int], Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.grad_fn:
            self.by_edge[result.grad_fn, result.output_nr] = result
        return result


def _scale_input(index: int, factor: float, gradients: tuple, _: tuple) -> tuple:
    return tuple(g * factor if place == index and g is not None else g for place, g in enumerate(gradients))


def _is_summed(index: int, rule: Rule, before: Part, after: Part) -> bool:
    """Also as in mean * len(y), where a written-out density would take the batch's size for a factor of its own."""
    unit = next((head.units[index] for head in rule.heads if index in head.units), None)
    grows = unit is not None and math.isclose(unit.of(after), 2 * unit.of(before)) and unit.of(after) > 0
    return grows or (index in rule.undivided and before.weight == after.weight)


def _is_one(factor: float) -> bool:
    return math.isclose(factor, 1, rel_tol=1e-6)


def _signature(parts: list[Part]) -> tuple:
    return tuple((kind(part.node), len(part.path)) for part in parts)


def _denominator(parts: list[Part], rule: Rule) -> float:
    weight = sum(parts[index].weight for index in rule.spans)
    return 1 / weight if weight else 0.0


def _sizes(parts: list[Part], rule: Rule) -> tuple[float, ...]:
    """A batch's terms; its largest divisor; the same without any constant factor; and with all of them."""
    terms = sum(head.terms(parts) for head in rule.heads)
    divisor = max((head.divisor(parts) for head in rule.heads), default=0)
    written = max((rule.spans[index] * parts[index].count for index in rule.spans), default=0)
    return terms, divisor, min(terms, written), _denominator(parts, rule)
