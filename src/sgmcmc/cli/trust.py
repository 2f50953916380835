"""What a stored run or sweep may ask for. Whatever is not listed here needs the user's trust."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from sgmcmc.cli import CONFIGS
from sgmcmc.cli.instantiating import is_foreign
from sgmcmc.runs import files, parts

# Those of Lightning's arguments that name no file, class or plugin.
TRAINER_OPTIONS = {
    *("accelerator", "devices", "num_nodes", "strategy", "precision", "sync_batchnorm", "use_distributed_sampler"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "accumulate_grad_batches"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "reload_dataloaders_every_n_epochs"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps", "log_every_n_steps"),
    *("enable_progress_bar", "enable_model_summary", "deterministic", "benchmark", "inference_mode", "detect_anomaly"),
}
# What a launcher may ask of its machine.
LAUNCHER_OPTIONS = {
    *("n_jobs", "partition", "account", "qos", "constraint", "gres", "timeout_min", "max_num_timeout", "mem_gb"),
    *("nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node", "gpus_per_task", "array_parallelism"),
    "signal_delay_s",
}
SETTINGS = {"seed", "data_dir", "init_from", "lr_factor", "budget", "tuned", "data", "model", "sampler", "trainer"}


def in_config(config: dict[str, Any]) -> str | None:
    """The first entry that needs trust. The schema is never instantiated."""
    trainer = config.get("trainer")
    for name in trainer if isinstance(trainer, dict) else []:
        if name not in TRAINER_OPTIONS:
            return f"trainer.{name}"
    for key, node in files.nodes({name: part for name, part in config.items() if name != "schema"}):
        if is_foreign(node):
            return f"{key}: {node.get(parts.TARGET, node)}"
    return None


def in_command(arguments: list[str]) -> str | None:
    """The first of a sweep's arguments that needs trust."""
    return next((a for a in arguments if a not in ("-m", "--multirun") and not _is_plain(a)), None)


def in_folder(directory: Path) -> str | None:
    """The first link that leads out of a folder. Loggers and Hydra would write through it."""
    links = (path for path in directory.rglob("*") if path.is_symlink())
    return next((str(link) for link in links if not link.resolve().is_relative_to(directory.resolve())), None)


@contextmanager
def imports(trusted: bool) -> Iterator[None]:
    """Unless trusted, keep the working folder off the import path, here and in any Python started from here."""
    safe = os.environ.get("PYTHONSAFEPATH")
    if not trusted:
        # It is not put back, since torch imports more at exit.
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd().resolve()]
        os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        if safe is None:
            os.environ.pop("PYTHONSAFEPATH", None)


def _is_plain(argument: str) -> bool:
    """Whether an override chooses a bundled config, or gives a known setting literal values."""
    try:
        (override,) = OverridesParser.create().parse_overrides([argument])
        key, values = override.key_or_group, _values(override)
    except HydraException:
        return False
    if override.package:
        return False
    if (group := CONFIGS / key).is_dir() and group.parent == CONFIGS:
        options = [None, "null", *(path.relative_to(group).as_posix()[:-5] for path in group.rglob("*.yaml"))]
        if all(value in options for value in values):
            return True
        if not all(isinstance(value, dict) for value in values):  # Hydra takes a dict for settings.
            return False
    if key.startswith("hydra.launcher."):
        return key.split(".", 2)[2] in LAUNCHER_OPTIONS and all(re.fullmatch(r"[\w.:,-]+", str(v)) for v in values)
    if key == "hydra.mode":
        return values == ["MULTIRUN"]
    configs = [reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], value) for value in values]
    literal = "${" not in str(values)
    return key.split(".")[0] in SETTINGS and literal and not any(in_config(parts.with_names(c)) for c in configs)


def _values(override: Override) -> list[Any]:
    """What an override can set. A range is made of numbers, and a glob picks among a group's files."""
    if override.is_choice_sweep() and override.value_type and override.value_type.name != "GLOB_CHOICE_SWEEP":
        return [Override._convert_value(value) for value in override.sweep_iterator()]
    return [None] if override.is_sweep_override() else [override.value()]
