"""A large frozen backbone is stored once, beside the samples, and the Sampler's checkpoints leave it out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from sgmcmc.runs import files
from sgmcmc.runs.store import Reader

LEAST_BYTES = 2**20  # Below this, it is worth more that the checkpoint is an ordinary one.


def left_out(module: nn.Module) -> dict[str, str]:
    """Keys of the state dict, each with the name under which its tensor is stored."""
    names = {id(p): name for name, p in module.named_parameters() if not (p.requires_grad or is_lazy(p))}
    if sum(p.nbytes for p in module.parameters() if id(p) in names) < LEAST_BYTES:
        return {}
    return {key: names[id(value)] for key, value in module.state_dict(keep_vars=True).items() if id(value) in names}


def fill_in_on_loading(trainer: Any, module: nn.Module) -> Callable[[], None]:
    """From the run beside the checkpoint; or else the module keeps its own, which resuming compares with the run's.

    Returns how to stop.
    """

    def fill_in(_: nn.Module, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if missing := {key: name for key, name in left_out(module).items() if prefix + key not in state}:
            folder = Path(trainer.ckpt_path or "").parent
            stored = Reader(folder).fixed() if trainer.ckpt_path and (folder / files.MANIFEST).is_file() else {}
            own = dict(module.named_parameters())
            state |= {prefix + key: stored.get(name, own[name].detach()) for key, name in missing.items()}

    return module.register_load_state_dict_pre_hook(fill_in).remove
