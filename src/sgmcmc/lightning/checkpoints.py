"""When a run is saved; and what Lightning's checkpoints lack: being atomic, and the random generators' state."""

import io
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from sgmcmc import seeds
from sgmcmc.lightning import backbone, private
from sgmcmc.runs import files

AGREE_EVERY = 20  # Steps between the ranks' agreeing on whether to save or stop.


class Clock:
    """Says when a checkpoint is due: after the first step, and then every so many seconds."""

    def __init__(self, seconds: float, resumed: bool) -> None:
        self._seconds, self._saved_at, self._has_checkpoint = seconds, time.monotonic(), resumed

    def poll(self, trainer: Any, step: int, signal: int) -> tuple[int, bool]:
        """The signal to stop for, or 0, and whether a checkpoint is due. All ranks get the same answer."""
        due = time.monotonic() - self._saved_at >= self._seconds
        if trainer.world_size > 1:
            own = torch.tensor([signal, due], device=trainer.strategy.root_device)
            signal, due = (0, False) if step % AGREE_EVERY else trainer.strategy.reduce(own, reduce_op="max").tolist()
        return signal, due or not self._has_checkpoint

    def reset(self) -> None:
        self._saved_at, self._has_checkpoint = time.monotonic(), True


def save(trainer: Any, directory: Path) -> None:
    """Every rank calls this. Lightning's own saving moves a file from the temporary folder, which can tear it."""
    checkpoint = private.checkpoint_of(trainer)
    for key in backbone.left_out(trainer.lightning_module):
        checkpoint["state_dict"].pop(key, None)
    for owner in ("", "datamodule_"):
        # Resuming does not need them, and one Path among them would keep the file from loading weights-only.
        keys = checkpoint.keys() & {f"{owner}{key}" for key in ("hyper_parameters", "hparams_name", "hparams_type")}
        if keys and not _loads_weights_only([checkpoint[key] for key in keys]):
            checkpoint = {key: value for key, value in checkpoint.items() if key not in keys}
    if trainer.is_global_zero:
        files.write_atomically(
            directory / files.CHECKPOINT, lambda partial: torch.save(checkpoint, partial), RuntimeError
        )
    trainer.strategy.barrier()


def _loads_weights_only(value: object) -> bool:
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except Exception:  # Pickling raises whatever the value does.
        return False
    return True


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
        private.given_train_loader(trainer).generator.set_state(state["loader"])
    seeds.set_global_state(state["global"])


def restore_after_loader(trainer: Any, saved: dict[str, Any], cleanup: ExitStack) -> None:
    """Undo the draws that an unbroken run would not have made."""
    if saved["epoch_ended"]:
        private.skip_validation_without_drawing(trainer, cleanup)
    else:
        restore_before_loader(trainer, saved)
