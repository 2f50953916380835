"""What Lightning's checkpoints lack: being atomic, and the state of the random generators."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sgmcmc import seeds
from sgmcmc.runs import files

_PLAIN = (bool, int, float, str, type(None), torch.Tensor)


def save(trainer: Any, directory: Path) -> None:
    """Every rank calls this. Lightning's own saving moves a file from the temporary folder, which can tear it."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        # Resuming does not need them, and one Path among them would keep the file from loading weights-only.
        if any(type(value) not in _PLAIN for value in tree_leaves(checkpoint.get(key, {}))):
            del checkpoint[key]
    if trainer.is_global_zero:
        files.write_atomically(
            directory / files.CHECKPOINT, lambda partial: torch.save(checkpoint, partial), RuntimeError
        )
    trainer.strategy.barrier()


def randomness(trainer: Any) -> dict[str, Any]:
    generator = getattr(trainer.train_dataloader, "generator", None)
    own = {"global": seeds.global_state(), "loader": generator.get_state() if generator else None}
    ranks = [own] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(ranks, own)
    return {"ranks": ranks, "epoch_ended": trainer.is_last_batch}


def restore_before_loader(trainer: Any, saved: dict[str, Any]) -> None:
    """Lightning starts the loader, which draws the next shuffle, before on_train_start."""
    state = saved["ranks"][trainer.global_rank % len(saved["ranks"])]
    if state["loader"] is not None:
        trainer.fit_loop._data_source.dataloader().generator.set_state(state["loader"])
    seeds.set_global_state(state["global"])


def restore_after_loader(trainer: Any, saved: dict[str, Any], cleanup: ExitStack) -> None:
    """Undo the draws that an unbroken run would not have made."""
    if saved["epoch_ended"]:  # Lightning is about to start the validation loader, only to skip it.
        loop, skip = trainer.fit_loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end"
        setattr(loop, skip, seeds.preserved_randomness()(getattr(loop, skip)))
        cleanup.callback(delattr, loop, skip)
    else:
        restore_before_loader(trainer, saved)
