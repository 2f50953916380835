"""What may change when a stored run goes on."""

import copy
import inspect
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from sgmcmc.cli.config import LENGTHS, Config, changed_data
from sgmcmc.cli.messages import unknown_key
from sgmcmc.errors import DataError, SettingError, check_unchanged
from sgmcmc.runs import files, parts

FREE_IN_SWEEP = (
    "data_dir",
    "data.path",
    "figure",
    "trainer.*",
    "sampler.samples",
    "sampler.until_ess",
    "sampler.checkpoint_seconds",
    "sampler.verbose",
    "schema*",
)
FREE = (*FREE_IN_SWEEP, "sampler.kernel.lr", "sampler.kernel.momentum", "sampler.kernel.epsilon")


def overridden(stored: Config, arguments: list[str]) -> Config:
    """A stored config with command-line overrides, of which only the harmless ones pass."""
    config = copy.deepcopy(stored)
    overrides = OverridesParser.create().parse_overrides(arguments)
    if any(override.key_or_group in [f"trainer.{length}" for length in LENGTHS] for override in overrides):
        config["trainer"] |= dict.fromkeys(LENGTHS)
        config["sampler"]["until_ess"] = None  # The new length is meant, unless this is typed too.
    for override in overrides:
        if override.is_sweep_override():
            raise SettingError(f"A resumed run cannot be swept over {override.key_or_group}: start a new sweep.")
        *parents, name = override.key_or_group.split(".")
        node = config["names"] if not parents and name in config["names"] else config
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if not isinstance(node, dict) or (name not in node and not override.is_add()):
            raise unknown_key(override.key_or_group)
        node[name] = override.value()
    config = parts.with_names(config)
    refuse_changes(stored, config, FREE)
    return config


def refuse_changes(stored: Config, config: Config, free: tuple[str, ...]) -> None:
    before, now = dict(files.leaves(stored)), dict(files.leaves(config))
    for key in sorted(before.keys() | now.keys(), key=lambda key: (not key.startswith("names."), key)):
        if before.get(key) != now.get(key) and not any(fnmatchcase(key, pattern) for pattern in free):
            name = key.removeprefix("names.")
            check_unchanged({name: before[key] if key in before else _default(stored, key)}, {name: now.get(key)})


def _default(config: Config, key: str) -> Any:
    """What a bundled part took for a setting that its config lacks, as that of an earlier release may."""
    place, _, name = key.rpartition(".")
    target = dict(files.leaves(config)).get(f"{place}.{parts.TARGET}")
    parameter = inspect.signature(parts.find(str(target))).parameters.get(name) if parts.is_part(target) else None
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def refuse_other_data(directory: Path, stored: Config, config: Config) -> None:
    if difference := changed_data(directory, stored, config):
        raise DataError(
            f"Cannot resume with different data ({difference}). Give the run the data that it began with, "
            "or start a new run in another folder."
        )


def same_length(stored: Config, config: Config) -> bool:
    return all(stored["trainer"][length] == config["trainer"][length] for length in LENGTHS)


def resume_command(command: str, directory: Path, needs_trust: bool) -> str:
    return f"{command} {shlex.quote(f'resume={directory}')}{' trust=true' * needs_trust}"
