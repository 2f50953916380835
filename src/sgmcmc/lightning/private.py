"""Every use of what Lightning keeps private. Tests cover each, and pyproject.toml holds Lightning to one release."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning.utilities import rank_zero_only

from sgmcmc import seeds


def checkpoint_of(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def given_train_loader(trainer: Any) -> Any:
    """It is there before `trainer.train_dataloader` is."""
    return trainer.fit_loop._data_source.dataloader()


def skip_validation_without_drawing(trainer: Any, cleanup: ExitStack) -> None:
    """Resumed at an epoch's end, Lightning starts the validation loader only to skip it, which draws a seed."""
    loop, skip = trainer.fit_loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end"
    setattr(loop, skip, seeds.preserved_randomness()(getattr(loop, skip)))
    cleanup.callback(delattr, loop, skip)


def take_rank_from(trainer: Any) -> None:
    """Loggers read their rank from SLURM_PROCID, and so write nothing in a task that has a run of its own."""
    rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
