"""All that a checkpoint needs of the chains, as data."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from torch import Tensor

from sgmcmc.engine.mass import Coordinates
from sgmcmc.engine.readings import Readings
from sgmcmc.kernels import State


@dataclass
class PriorState:
    """`mean` is that of the Gaussian priors, unless it is 0. `precisions` are the Gibbs steps': [chains, tensors].

    `scales` are the stds that the warm-up has learned, one for each layer.
    """

    mean: Tensor | None
    precisions: Tensor
    scales: list[float] = field(default_factory=list)


@dataclass
class BatchState:
    """How far resident data have been read. `anchor` is the control variates' point and its exact gradient."""

    batches: int = 0
    gradients: int = 0
    anchor: tuple[Tensor, Tensor] | None = None


@dataclass
class ChainState:
    """`position` is the weights' own buffer. `step_size` is η before the schedule; `given_step_size`, the kernel's."""

    position: Tensor
    kernel: State
    prior: PriorState
    data: BatchState
    readings: Readings
    step_size: float
    given_step_size: float
    coordinates: Coordinates | None = None
    step: int = 0
    draws: int = 0
    quiet_until: int = 0  # A warm-up may keep the noise off at first.


def as_data(record: Any) -> Any:
    """Nested dataclasses as dicts, which load weights-only. Tensors are not copied."""
    if not is_dataclass(record):
        return record
    return {part.name: as_data(getattr(record, part.name)) for part in fields(record)}


def restore(record: Any, data: dict[str, Any]) -> None:
    """The reverse of `as_data`, into a record that exists. A field that `data` lacks keeps its value."""
    for name in (part.name for part in fields(record) if part.name in data):
        if is_dataclass(getattr(record, name)):
            restore(getattr(record, name), data[name])
        else:
            setattr(record, name, data[name])
