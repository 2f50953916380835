"""What a source of gradients finds out about its data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Workload:
    """`num_data` is N. It counts the loss's terms, of which each of the `rows` may have many."""

    num_data: int
    batch_size: int | None
    steps_per_epoch: int
    steps: int
    fingerprint: str | None = None
    augmented: bool = False
    notes: list[str] = field(default_factory=list)
    rows: int | None = None  # By default N.
    probe: Any = None  # A batch (input, target) that is the same in every run, where the data are not resident.
    loss_holds_prior: bool = False  # The loss has a penalty, and no other prior may be applied.

    @property
    def batches(self) -> float:
        """The data's size over a step's share of it."""
        return (self.rows or self.num_data) / self.batch_size if self.batch_size else self.steps_per_epoch
