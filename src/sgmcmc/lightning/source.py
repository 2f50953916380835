"""What the Sampler callback needs from a source of gradients."""

from typing import Any

from torch import Tensor

from sgmcmc.data.tensors import Split
from sgmcmc.engine.target import Rereadable
from sgmcmc.engine.workload import Workload
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings

VALIDATIONS = 20


class Source:
    """`data` is the training set, if the source keeps it resident."""

    data: Split | None = None
    reading: Reading | None = None
    validate_every: int

    def __init__(self, trainer: Any, module: Any, settings: Settings) -> None:
        self.trainer, self.module, self.settings = trainer, module, settings
        self.validates = trainer.limit_val_batches != 0
        self._validation = trainer.val_check_interval, trainer.check_val_every_n_epoch

    def workload(self) -> Workload:
        raise NotImplementedError

    def supply(self) -> Split | Rereadable | None:
        """The data for a run's target. Called after `workload`."""
        return self.data

    def attach(self, run: Run) -> None:
        raise NotImplementedError

    def set_validation_interval(self, workload: Workload, horizon: int) -> None:
        """The Trainer's interval in transitions; at its default, about twenty times a run."""
        (interval, epochs), epoch = self._validation, workload.steps_per_epoch
        if isinstance(interval, int):
            self.validate_every = max(1, interval // self.trainer.accumulate_grad_batches)
        elif isinstance(interval, float) and interval < 1:
            self.validate_every = max(1, int(interval * epoch))
        else:
            self.validate_every = epoch * (epochs if (epochs or 1) > 1 else -(-horizon // (VALIDATIONS * epoch)))

    def may_validate(self, index: int) -> bool:
        """Whether Lightning may run its validation loop after this batch."""
        trainer, interval = self.trainer, self._validation[0]
        within_epochs = not isinstance(interval, float) or interval != 1
        ends = trainer.is_last_batch or index + 1 >= trainer.num_training_batches or trainer.should_stop
        return bool((within_epochs or ends) and trainer.enable_validation)

    def before_batch(self, batch: Any, index: int) -> str | None:
        """May return a note for the user."""
        return None

    def before_backward(self, loss: Tensor) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_batch(self) -> bool:
        """Whether the chain is at a step boundary."""
        return True

    def warnings(self) -> list[str]:
        return []

    def release(self) -> None:
        """Undo every change to the Trainer and the module."""
