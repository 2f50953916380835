"""What a run records of a module's step, found on a training batch, so that it can be run on data without targets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, distributions, nn

from sgmcmc.batches import arrays_in, called, is_tuple, mapped, tensors_in
from sgmcmc.errors import SettingError
from sgmcmc.functional import MODULE_LOCK, eval_mode, moved_to, uncompiled
from sgmcmc.model.distributions import elementwise, unvalidated
from sgmcmc.posterior.matching import plain_name
from sgmcmc.posterior.step.heads import Divisor, Head, distributions_of
from sgmcmc.posterior.step.runner import Step, are_close, has_method, layer_outputs
from sgmcmc.runs.store import Reader

# From a layer's output to what is averaged over samples, and back. Only the first uses the axis.
LINKS: dict[str, tuple[Any, Any]] = {
    "softmax": (torch.softmax, lambda mean: mean.clamp_min(torch.finfo(mean.dtype).tiny).log()),
    "identity": (lambda output, axis: output, lambda mean: mean),
    "sigmoid": (lambda output, axis: output.sigmoid(), lambda mean: mean.logit(torch.finfo(mean.dtype).eps)),
    "exp": (lambda output, axis: output.exp(), torch.log),
}


@dataclass
class StepFacts:
    """JSON values. A run of release 0.1 has none, and gets these defaults."""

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


def find_facts(step: Step, batch: Any, rows: int) -> StepFacts:
    """`batch` has so many rows, and has not been transferred. The step must not be random."""
    entries, ready = _entries(batch), step.transferred(batch)
    kind = "dict" if isinstance(batch, Mapping) else "tuple" if is_tuple(batch) else "other"
    facts = StepFacts("tensor" if torch.is_tensor(batch) else kind, method=step.method, divisor=step.divisor)
    facts.data_hooks = step.has_data_hooks
    facts.entries = {key: torch.is_tensor(value) for key, value in entries.items()}
    facts.rows_first = bool(entries) and all(
        torch.is_tensor(value) and value.shape[:1] == (rows,) and rows not in value.shape[1:]
        for value in entries.values()
    )
    outputs, heads = step.outputs(ready), [replace(head, shortcut=None) for head in step.heads(ready)]
    if not outputs:
        return facts
    facts.prepares = _prepares(step, batch, tensors_in(outputs[-1][1]))
    names = {layer: plain_name(name) for name, layer in step.module.named_modules()}
    facts.network = [names[outputs[-1][0]], sum(layer is outputs[-1][0] for layer, _ in outputs) - 1]
    for head in heads:
        if not (scored := next(({names[layer]: link} for layer, out in outputs for link in _links(out, head)), None)):
            facts.layers = {}
            break
        facts.layers |= scored
    places = (
        place for head in heads[:1] for place, out in enumerate(arrays_in(outputs[-1][1])) if any(_links(out, head))
    )
    facts.scored_output = next(places, None)

    def predictions(batch: Any) -> list[Tensor]:
        ready = step.transferred(batch)
        if not heads:
            return arrays_in(step.outputs(ready)[-1][1])
        with unvalidated():
            return [_parameter(each) for each in distributions_of(lambda: step.run(ready), heads)]

    expected, unused = predictions(batch), []
    for key, value in entries.items():
        with suppress(Exception):
            others = [torch.full_like(value, fill) for fill in (0, 1)] if torch.is_tensor(value) else [None]
            found = [predictions(_with(batch, key, other)) for other in others]
            unused += [key] * all(len(each) == len(expected) and all(map(are_close, each, expected)) for each in found)
    inputs = {key: value for key, value in entries.items() if key not in unused and torch.is_tensor(value)}
    facts.targets = {key: _form(entries[key], inputs) for key in unused if len(unused) < len(entries)}
    return facts


def _entries(batch: Any) -> dict[str, Any]:
    pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if is_tuple(batch) else ()
    return {str(key): value for key, value in pairs}


def _with(batch: Any, key: str, value: Any) -> Any:
    if is_tuple(batch):
        items = [value if str(place) == key else item for place, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else items
    changed = mapped(lambda tensor: tensor, batch)
    changed[key] = value
    return changed


def _form(target: Any, inputs: dict[str, Tensor]) -> list[Any]:
    if not torch.is_tensor(target):
        return [None, []]
    axes: list[Any] = [(size, [key, axis]) for key, tensor in inputs.items() for axis, size in enumerate(tensor.shape)]
    shape = []
    for size in target.shape:  # The rows are tied to the inputs' rows, a length to their length, and so on.
        tie = next((each for each in axes if each[0] == size > 1), None)
        axes = [each for each in axes if not tie or each[1][0] != tie[1][0] or each[1][1] > tie[1][1]]
        shape.append(tie[1] if tie else size)
    return [str(target.dtype).removeprefix("torch."), shape]


def _made_up(dtype: str | None, shape: list[Any], known: dict[str, Any]) -> Tensor | None:
    if not isinstance(kind := getattr(torch, str(dtype), None), torch.dtype):
        return None
    sizes = {(key, axis): size for key, value in known.items() for axis, size in enumerate(getattr(value, "shape", ()))}
    return torch.ones([size if isinstance(size, int) else sizes.get(tuple(size), 1) for size in shape], dtype=kind)


def _prepares(step: Step, batch: Any, expected: list[Tensor]) -> bool | None:
    module = step.module
    if not (is_tuple(batch) and has_method(module, "forward")):
        return None
    try:
        with uncompiled():
            outputs = layer_outputs(
                module, lambda: called(module, mapped(Tensor.clone, moved_to(module, batch[0]))), []
            )
    except Exception:
        return None
    found = (tensors_in(output) for _, output in outputs)
    return not any(len(each) == len(expected) and all(map(are_close, each, expected)) for each in found)


def _parameter(distribution: distributions.Distribution) -> Tensor:
    """Class probabilities, or the mean, or else a draw's worth of its density."""
    core = elementwise(distribution)
    if isinstance(core, distributions.Categorical):
        return core.probs
    with suppress(NotImplementedError):
        return core.mean
    return torch.cat([tensor.flatten() for tensor in tensors_in(vars(core))])


def _links(output: Any, head: Head) -> Iterator[list[Any]]:
    """The ways in which this output is the head's prediction."""
    assert head.found
    wanted = _parameter(head.found).float()
    if not (torch.is_tensor(output) and output.is_floating_point() and wanted.numel()):
        return
    if isinstance(elementwise(head.found), distributions.Categorical):
        for axis in range(-1, -output.ndim, -1):
            if output.shape[axis] == wanted.shape[-1]:
                # The loss may take only some of the rows, as it does of a graph's nodes.
                rows = output.float().softmax(axis).movedim(axis, -1).flatten(0, -2)
                few = wanted.flatten(0, -2)[:: max(1, wanted[..., 0].numel() // 4)]
                if all(torch.isclose(rows, row, 1e-4, 1e-9).all(1).any() for row in few):
                    yield ["softmax", axis]
    elif output.numel() == wanted.numel():
        for name in list(LINKS)[1:]:
            if are_close(LINKS[name][0](output.float(), -1).flatten(), wanted.flatten()):
                yield [name, -1]
