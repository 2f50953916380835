"""N, and the factors that make each batch's gradient an unbiased one of all the likelihood terms."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.rows import Rows, rows_of_batch
from sgmcmc.lightning.loss.analysis import find_structure
from sgmcmc.lightning.loss.factors import Results, apply_factors, is_one, with_factors
from sgmcmc.lightning.loss.faults import CONTRASTIVE, PENALTY, WEIGHTS, refusal
from sgmcmc.lightning.loss.graph import MEAN, Node, Part, kind, parts_of
from sgmcmc.lightning.loss.origins import Origins
from sgmcmc.lightning.loss.structure import Structure
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.sampling.settings import Settings

# The budget for estimating N, as parameters × numbers in the rows. Over 512 rows are read only if a 128th of it allows.
SURVEY_WORK = 2**33
ATTEMPTS = 32  # To meet again a branch that training_step takes at random.


class _Counts(NamedTuple):
    rows: float
    terms: float
    divisor: float  # The largest of the heads'.
    counted: float  # The share of the divisor that is a count, and no constant factor.
    total_divisor: float


class Reading:
    """What a few trial steps show of a loss. `size` is the number of rows in the training set.

    `num_data` is N, and `unscaled` says that no batch's loss needs a factor.
    """

    def __init__(self, trial: Trial, rows: Rows, size: int, settings: Settings) -> None:
        self.trial, self.rows, self.size, self.settings = trial, rows, size, settings
        self.faults: list[str] = []
        self._factors: dict[tuple | None, float] = {}
        self._structures: dict[tuple, Structure] = {}
        parts, self.structure, count = self._first_trace()
        self._check(self.structure)
        seen = [_counts(parts, self.structure, count)]
        if self.structure.countable and not settings.num_data:
            seen = self._survey() or seen
        self._per_row = mean = _Counts(
            *(sum(each) / sum(batch.rows for batch in seen) for each in zip(*seen, strict=True))
        )
        self._steady = all(math.isclose(batch.divisor / batch.rows, mean.divisor, rel_tol=1e-6) for batch in seen)
        self._n_per_row = (
            1 if not self.structure.countable else mean.counted if self.as_written else mean.divisor
        ) or 1
        self.num_data = settings.num_data or max(1, round(size * self._n_per_row))
        self.unscaled = bool(settings.num_data) or (
            self._steady and all(map(is_one, self.factors(parts, self.structure, count)))
        )

    @property
    def as_written(self) -> bool:
        """Whether the loss is no likelihood, so that its terms keep the weights that they have."""
        return bool(set(self.faults) - {PENALTY})

    @cached_property
    def carries_state(self) -> bool:
        return self.trial.carries_state(self.rows)

    @property
    def note(self) -> str:
        count = self._per_row.terms
        terms = f"{'' if self._steady else 'on average '}{count:,.4g} term{'s' * (count != 1)}"
        found = f"The loss has {terms} for each row" if self.structure.countable else "A row counts as one term"
        if (copies := max((head.copies for head in self.structure.heads), default=1)) > 1 and not self.as_written:
            found += f" ({copies} copies of a target count once)"
        if self.settings.num_data:
            found += ". U is the given num_data × the loss"
        else:
            written = self.as_written or not self.structure.countable
            found += f", in {self.size:,} rows. {'U is N × the loss' if written else 'Each term counts once'}"
        if self.faults:
            found += f". This posterior is a generalised one: the loss {' and '.join(self.faults)}"
        return f"{found}{', which is the prior' * (self.faults[-1:] == [PENALTY])}."

    def rescale(self, root: Node, loss: Tensor, batch: Any, count: float) -> float:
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

    def weighted(self, step: Callable[[], Tensor | None], batch: Any, count: float) -> Tensor | None:
        """The loss that `step` returns, with each part's factor in its value and not only in its gradient."""
        with Results() as results:
            loss = step()
        if loss is None or not loss.grad_fn:
            return loss
        return with_factors(loss, *self.read(loss.grad_fn, loss, batch, count), results)

    def read(self, root: Node, loss: Tensor, batch: Any, count: float) -> tuple[list[Part], list[float]]:
        """A batch's parts and their `factors`; or no parts and one factor for the whole."""
        if self.settings.num_data or not self.structure.countable:
            return [], [1.0]
        parts = parts_of(root, loss.device)
        if any(kind(part.node) == "CompiledFunction" for part in parts) and _signature(parts) not in self._structures:
            if not self._steady or len(self.structure.heads) > 1 or self.structure.penalties:
                raise SettingError(
                    "torch.compile hides how many terms each batch's loss has. Compile the network alone, and "
                    "compute the loss outside it."
                )
            return [], [self.size * self._n_per_row / self.num_data]
        served = rows_of_batch(batch, round(count))
        structure = self._structure_for(parts, served, served.indices, range(ATTEMPTS))
        if any(parts[index].uneven for index in structure.divisor_per_term.keys() - structure.weighted_by_targets):
            self._refuse_faults([WEIGHTS])
        if any(parts[index].weight for index in structure.switched_off):
            self._refuse_faults(["has a part that is switched on during the run"])
        return parts, self.factors(parts, structure, count)

    def factors(self, parts: list[Part], structure: Structure, count: float) -> list[float]:
        """With these, N × the loss is the batch's negative log-likelihood × the number of such batches."""
        if not (structure.countable and self._per_row.total_divisor):
            return [1.0] * len(parts)
        if self.as_written:  # Divide by the whole data's count or total weight, and not by this batch's.
            divisors = [structure.total_divisor(parts) * self._n_per_row / self._per_row.total_divisor]
        else:
            divisors = [head.divisor(parts) for head in structure.heads] or [0.0]
        scale = self.size / (count * self.num_data)
        factors = [max(divisors) * scale] * len(parts)
        if len(divisors) > 1:
            for head, divisor in zip(structure.heads, divisors, strict=True):
                for index in head.uses:
                    factors[index] = divisor * scale
        for index in structure.penalties:
            factors[index] = 1.0
        return factors

    def known_structure(self, parts: list[Part]) -> Structure | None:
        return self._structures.get(_signature(parts))

    def _first_trace(self) -> tuple[list[Part], Structure, int]:
        """Of the first batch that has any terms."""
        for seed, batch in enumerate(self.rows.batches()[:ATTEMPTS]):
            found = self._trace(self.rows, batch, seed)
            if found and (found[1].heads or not found[1].countable):
                return *found, len(batch)
        raise ValueError("it returned no loss with a gradient and a term")

    def _check(self, structure: Structure) -> None:
        if structure.ambiguity and not self.settings.num_data:
            raise SettingError(structure.ambiguity)
        self._check_growth(structure)
        self._refuse_faults(structure.faults)
        if structure.scaled and not (self.settings.num_data or self.settings.generalised):
            raise SettingError(
                "The training loss writes out a density that seems to be scaled by a constant, as a loss per "
                "dimension, in bits or without a Gaussian's 1/2 is, which would temper the posterior. Return the mean "
                "over rows of −log p itself. Or keep the loss and pass Sampler(num_data=N), where N × the loss is "
                f"−log p of all the data: {self.size:,} × the dimension for a loss per dimension. If the factor "
                "belongs to the density, as a number of trials does, N is the number of terms: "
                f"{self.size:,} with one for each row."
            )

    def _trace(self, rows: Rows, indices: list[int], seed: int) -> tuple[list[Part], Structure] | None:
        origins = Origins(self.trial.trainer.strategy.root_device)
        loss = self.trial.loss(rows, indices, seed, origins)
        if loss is None:
            return None
        parts = parts_of(loss.grad_fn, loss.device)
        structure = find_structure(parts, origins, len(indices))
        if all(part.count for part in parts):  # A part with no term shows too little.
            self._structures[_signature(parts)] = structure
        return parts, structure

    def _structure_for(self, parts: list[Part], rows: Rows, indices: list[int], seeds: Iterable[int]) -> Structure:
        signature = _signature(parts)
        if signature in self._structures:
            return self._structures[signature]
        for seed in seeds:
            found = self._trace(rows, indices, seed)
            if found and _signature(found[0]) == signature:
                self._refuse_faults(found[1].faults)
                return found[1]
        raise SettingError(
            "training_step computes its loss in a way that a trial of it does not repeat, so its terms cannot be "
            "counted. Return the mean of the terms, and pass their number as Sampler(num_data=)."
        )

    def _survey(self) -> list[_Counts]:
        """The same rows whatever the seed, the batch size or the machine, so that runs agree on N."""
        rows, seen = self.rows, []
        with seeded(0):
            numbers = sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree_leaves(rows.load(rows.indices[:1])))
        affordable = SURVEY_WORK // max(1, numbers * sum(p.numel() for p in self.trial.module.parameters()))
        for seed, batch in enumerate(rows.batches(max(8, min(512, affordable), affordable // 128))):
            if (parts := self._parts(batch, seed)) is not None:
                seen.append(_counts(parts, self._structure_for(parts, rows, batch, [seed]), len(batch)))
        if len(seen) > 1 and len({batch.divisor for batch in seen}) == 1 and seen[-1].rows < seen[0].rows:
            seen.pop()  # The loss divides by the size of a full batch, so a short one would mislead.
        return seen if any(batch.terms for batch in seen) else []

    def _parts(self, indices: list[int], seed: int) -> list[Part] | None:
        try:
            loss = self.trial.loss(self.rows, indices, seed)
        except Exception:
            if len(indices) == self.rows.batch_size and not self.rows.transferred:
                raise
            return None  # The module takes batches of one size only.
        return None if loss is None else parts_of(loss.grad_fn, loss.device)

    def _check_growth(self, structure: Structure) -> None:
        """Repeating a batch must double its terms and halve their weights, which a sum or a loss on pairs does not."""
        few = self.rows.indices[: max(2, min(self.rows.batch_size // 2, 4))]
        once, twice = self._parts(few, 0), self._parts(few * 2, 0)
        if not once or not twice or _signature(once) != _signature(twice) or self.known_structure(once) != structure:
            return
        for index in structure.divisor_per_term:
            before, after = once[index], twice[index]
            if after.shape.numel() * after.classes > 3 * before.shape.numel() * before.classes > 0:
                # Pairs of rows, unless the step picks its terms at random.
                again = [self._parts(few * copies, seed) or [] for seed in (1, 2) for copies in (1, 2)]
                shapes = [[part.shape for part in parts] for parts in (once, twice, *again)]
                if shapes == shapes[:2] * 3:
                    structure.faults, structure.countable = [CONTRASTIVE], False
            elif after.count > before.count > 0 and _is_summed(index, structure, before, after):
                raise SettingError(
                    "The training loss is summed over the batch, so lr would depend on the batch's size. "
                    "Return the mean over the batch (reduction='mean')."
                )

    def _refuse_faults(self, faults: list[str]) -> None:
        if faults and not self.settings.generalised:
            raise refusal(faults)
        self.faults = sorted({*self.faults, *faults}, key=lambda fault: (fault == PENALTY, fault))


def _is_summed(index: int, structure: Structure, before: Part, after: Part) -> bool:
    """Also as in mean * len(y), where the batch's size would pass for a factor of a written-out density."""
    own = next((head.own_factors[index] for head in structure.heads if index in head.own_factors), None)
    grows = own is not None and math.isclose(own.of(after), 2 * own.of(before)) and own.of(after) > 0
    return grows or (index in structure.undivided and before.weight == after.weight)


def _signature(parts: list[Part]) -> tuple:
    return tuple((kind(part.node), len(part.path)) for part in parts)


def _counts(parts: list[Part], structure: Structure, rows: float) -> _Counts:
    terms = sum(head.terms(parts) for head in structure.heads)
    divisor = max((head.divisor(parts) for head in structure.heads), default=0)
    counted = max((each * parts[index].count for index, each in structure.divisor_per_term.items()), default=0)
    return _Counts(rows, terms, divisor, min(terms, counted), structure.total_divisor(parts))
