"""What a run records of a module's step, found on a training batch, so that it can be run on data without targets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.batches import is_tuple, mapped
from sgmcmc.errors import SettingError
from sgmcmc.functional import MODULE_LOCK, eval_mode, uncompiled
from sgmcmc.model.distributions import unvalidated
from sgmcmc.posterior.step.heads import Divisor
from sgmcmc.runs.store import Reader

# From a layer's output to what is averaged over samples, and back. Only softmax uses the axis.
LINKS: dict[str, tuple[Any, Any]] = {
    "softmax": (torch.softmax, lambda mean: mean.clamp_min(torch.finfo(mean.dtype).tiny).log()),
    "identity": (lambda output, axis: output, lambda mean: mean),
    "sigmoid": (lambda output, axis: output.sigmoid(), lambda mean: mean.logit(torch.finfo(mean.dtype).eps)),
    "exp": (lambda output, axis: output.exp(), torch.log),
}


@dataclass
class StepFacts:
    """Stored in the manifest under these names. A `BayesianModule`, or a run of release 0.1, has the defaults."""

    kind: str | None = None  # Of a batch: "tuple", "dict", "tensor" or "other".
    entries: dict[str, bool] = field(default_factory=dict)  # By key or place: whether it is a tensor.
    # The entries on which no prediction depends: each one's type, and for each axis a size or [entry, axis].
    targets: dict[str, list[Any]] = field(default_factory=dict)
    rows_first: bool = False  # Whether every tensor has the rows as its first axis, and only there.
    method: str | None = None  # The step that gives the same predictions every time.
    divisor: Divisor = None
    autocast: str | None = None  # The type of mixed precision, where frozen half-precision weights need it.
    data_hooks: bool = False  # Whether a datamodule's hooks prepare the batches.
    prepares: bool | None = False  # Whether the step's output differs from forward(batch[0]); None if that fails.
    layers: dict[str, list[Any]] = field(default_factory=dict)  # Those whose output is scored: its link and axis.
    network: list[Any] = field(default_factory=list)  # The last layer to return: its name, and its earlier calls.
    scored_output: int | None = None  # Its place among the arrays that the network returns.

    @classmethod
    def of(cls, run: Reader) -> "StepFacts":
        stored = run.manifest.get("step") or {}
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})

    @contextmanager
    def running(self, module: nn.Module, gradients: bool = False) -> Iterator[None]:
        """What every use of the module outside training needs."""
        kind = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(self.autocast))
        mixed = (
            torch.autocast(next(module.parameters()).device.type, kind, cache_enabled=False) if kind else nullcontext()
        )
        with MODULE_LOCK, eval_mode(module), torch.set_grad_enabled(gradients), uncompiled(), unvalidated(), mixed:
            yield

    def completed(self, given: Any) -> tuple[Any, bool]:
        """A batch with made-up targets where it lacks them, and whether it had them all."""
        inputs = [key for key in self.entries if key not in self.targets]
        if self.kind not in ("tuple", "dict") or self.fits(given):
            return given, True
        if self.kind == "dict" and isinstance(given, Mapping):
            known = dict(given)
        elif self.kind == "tuple" and is_tuple(given) and self._match(given, inputs):
            known = dict(zip(inputs, given, strict=True))
        elif self.kind == "tuple" and is_tuple(given) and self._match(given, list(self.entries)[: len(given)]):
            known = dict(zip(self.entries, given, strict=False))
        else:
            known = {inputs[0]: given} if len(inputs) == 1 else {}
        if missing := [key for key in inputs if key not in known and (self.kind == "tuple" or not known)]:
            raise SettingError(
                f"The module is trained on a {self.kind} of {len(self.entries)}, and its predictions depend on "
                f"{'entries' if missing[1:] else 'entry'} {', '.join(missing)}, which these data lack."
            )
        made = {key: _made_up(form[0], form[1], known) for key, form in self.targets.items() if key not in known}
        if self.kind == "tuple":
            return [(known | made)[key] for key in self.entries], False
        batch = mapped(lambda tensor: tensor, given) if isinstance(given, Mapping) else known
        batch.update(made)
        return batch, not made

    def fits(self, batch: Any) -> bool:
        """Whether it has all that a training batch has."""
        if self.kind == "dict":
            return isinstance(batch, Mapping) and self.entries.keys() <= set(map(str, batch))
        return self.kind != "tuple" or (is_tuple(batch) and self._match(batch[: len(self.entries)], [*self.entries]))

    def _match(self, items: Any, keys: list[str]) -> bool:
        return [hasattr(item, "dtype") for item in items] == [self.entries[key] for key in keys]


def _made_up(dtype: str | None, shape: list[Any], known: dict[str, Any]) -> Tensor | None:
    if not isinstance(kind := getattr(torch, str(dtype), None), torch.dtype):
        return None
    sizes = {(key, axis): size for key, value in known.items() for axis, size in enumerate(getattr(value, "shape", ()))}
    return torch.ones([size if isinstance(size, int) else sizes.get(tuple(size), 1) for size in shape], dtype=kind)
