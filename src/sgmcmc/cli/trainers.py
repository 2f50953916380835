"""A config's Trainer, fitted to the way in which the command was started."""

import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sgmcmc.cli.config import Config
from sgmcmc.cli.instantiating import value_of
from sgmcmc.cli.resolving import on_several_devices
from sgmcmc.compat import package_of
from sgmcmc.errors import SettingError


def build_trainer(config: Config, module: Any, callbacks: list[Any], directory: Path) -> Any:
    package = package_of(module)
    assert package
    options = value_of(config["trainer"], "trainer")
    options["max_steps"] = options["max_steps"] or -1
    options["max_epochs"] = options["max_epochs"] or -1
    if options.get("accelerator") == "auto" and torch.backends.mps.is_available():
        options["accelerator"] = "cpu"  # Apple's GPUs have no float64.
    if isinstance(options.get("strategy"), str):  # The command starts the ranks itself.
        options["strategy"] = re.sub("_(spawn|fork|notebook)", "", options["strategy"])
    options["callbacks"] = [*callbacks, *(options.get("callbacks") or [])]
    logger = package.loggers.TensorBoardLogger(directory, name="", version="", default_hp_metric=False)
    own: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    own |= {"enable_autolog_hparams": False, "logger": logger, "default_root_dir": directory}
    if _tasks_are_not_ranks(on_several_devices(options)):
        own["plugins"] = [import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()]
    try:
        trainer = package.Trainer(**own | options)
        if environment := getattr(trainer.strategy, "cluster_environment", None):
            environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except Exception as error:  # Lightning's checks raise many kinds.
        raise SettingError(f"trainer: {error}") from error
    if trainer.num_nodes > 1 and ranks_to_start(trainer) and "NODE_RANK" not in os.environ:
        raise SettingError(
            f"trainer.num_nodes={trainer.num_nodes} would wait for ever for the other nodes: start one task for each "
            "device with srun or torchrun, or use launcher=slurm."
        )
    return trainer


def ranks_to_start(trainer: Any) -> int:
    """0 where the run is one process, or where srun or torchrun has started them."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return trainer.num_devices if environment and not environment.creates_processes_externally else 0


def _tasks_are_not_ranks(several_devices: bool) -> bool:
    """Lightning takes a Slurm job's tasks for the run's ranks, though each may have its own run, or srun none."""
    if "SLURM_NTASKS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" if several_devices else os.environ["SLURM_NTASKS"] != "1"
