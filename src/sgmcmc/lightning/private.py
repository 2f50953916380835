"""Every use of what Lightning keeps private. Tests cover each, and pyproject.toml holds Lightning to one release."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from pytorch_lightning.utilities import CombinedLoader, rank_zero_only

from sgmcmc import seeds
from sgmcmc.compat import is_a


def checkpoint_of(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def given_train_loader(trainer: Any) -> Any:
    """It is there before `trainer.train_dataloader` is."""
    return trainer.fit_loop._data_source.dataloader()


def batches_of(trainer: Any, copy_of: Callable[[Any], Any]) -> Iterator[Any]:
    """An epoch from a copy of each training loader, combined as the Trainer combines them."""
    own = trainer.fit_loop._combined_loader
    own = given_train_loader(trainer) if own is None else own
    own = own if is_a(own, "CombinedLoader") else CombinedLoader(own, "max_size_cycle")
    combined = type(own)(own.iterables, own._mode)
    combined.flattened = [copy_of(loader) for loader in own.flattened]
    return (batch for batch, *_ in combined)


def skip_validation_without_drawing(trainer: Any, cleanup: ExitStack) -> None:
    """Resumed at an epoch's end, Lightning starts the validation loader only to skip it, which draws a seed."""
    loop, skip = trainer.fit_loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end"
    setattr(loop, skip, seeds.preserved_randomness()(getattr(loop, skip)))
    cleanup.callback(delattr, loop, skip)


def take_rank_from(trainer: Any) -> None:
    """Loggers read their rank from SLURM_PROCID, and so write nothing in a task that has a run of its own."""
    rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]


def stand_in_for_optimizers(module: Any, configure: Callable[[], Any], cleanup: ExitStack) -> None:
    """Lightning has no hook between calling `configure_optimizers` and loading a checkpoint into its result."""
    vars(module)["configure_optimizers"] = configure
    cleanup.callback(restore_optimizers, module)


def restore_optimizers(module: Any) -> None:
    vars(module).pop("configure_optimizers", None)


def given_validation_loader(trainer: Any) -> Any:
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def swap_train_loader(trainer: Any, loader: Any) -> Any:
    """Returns what was there before: a loader, or the module that makes one."""
    source, trainer.fit_loop._combined_loader = trainer.fit_loop._data_source, None
    before, source.instance = source.instance, loader
    return before


def set_progress(trainer: Any, steps: int, epochs: int | None = None) -> None:
    """Make `global_step` and `current_epoch` read so. Without `epochs`, for the automatic optimisation that follows."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = steps
    if epochs is None:
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
    else:
        current = trainer.fit_loop.epoch_progress.current
        current.processed = current.completed = epochs


def saves_by_step(checkpoint_callback: Any) -> bool:
    return bool(checkpoint_callback._every_n_train_steps)


def transferred(trainer: Any, module: Any, batch: Any) -> Any:
    """A batch as `training_step` gets it: in the Trainer's precision, on its device, and past the module's hooks."""
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return module._apply_batch_transfer_handler(batch, trainer.strategy.root_device)
