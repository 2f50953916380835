"""A run's config as plain data: resolving it, storing it, and what may change on resuming."""

import copy
import inspect
import math
import os
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from sgmcmc.cli import trust as trusting
from sgmcmc.cli.instantiating import call, is_foreign
from sgmcmc.cli.messages import unknown_key
from sgmcmc.errors import DataError, SettingError, StoreError, check_count, check_number, check_unchanged
from sgmcmc.limits import MOST_STEPS, USUAL_ESS, check_given, check_limits
from sgmcmc.runs import files, parts

Config = dict[str, Any]

LENGTHS = ("max_epochs", "max_steps")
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


class NothingToScale(SettingError):
    """A sweep leaves such a run out, since it would repeat the one at lr_factor=1."""


def resolved(composed: DictConfig, hydra_config: Any) -> Config:
    for name in ("seed", "data_dir", "init_from", "lr_factor", "tuned", "model", "sampler", "trainer"):
        if name not in composed:
            raise SettingError(f"A run needs {name}: set it, rather than remove it.")
    typed = [override.partition("=")[0].lstrip("+") for override in hydra_config.overrides.task]
    if "tuned.chains" not in typed and _steps_through_lightning(composed.trainer):
        composed.tuned.chains = 1
    if composed.sampler.get("schedule") and composed.tuned.get("network_std") == "auto":
        with open_dict(composed):  # The schedule may switch off the noise from which scales are learned.
            del composed.tuned["network_std"]
    config: Any = parts.with_names(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    tuned, trainer = config.pop("tuned"), config["trainer"]
    if all(trainer[length] is None for length in LENGTHS) and tuned["small"] and is_left_to_auto(config):
        trainer["max_steps"], config["sampler"]["until_ess"] = MOST_STEPS, config["sampler"]["until_ess"] or USUAL_ESS
    elif all(trainer[length] is None for length in LENGTHS):
        trainer |= {"max_steps": tuned["steps"]} if tuned["steps"] else {"max_epochs": tuned["epochs"]}
    del config["swept"]
    if config["model"].get("likelihood", "") is None:  # A `_target_` of the user's own need not take it.
        del config["model"]["likelihood"]
    check_number("lr_factor", factor := config.pop("lr_factor"), above=0)
    if factor != 1:
        kernel = config["sampler"].get("kernel") or {}
        if not isinstance(kernel.get("lr"), int | float):
            raise NothingToScale(f"lr_factor={factor} has nothing to multiply: this sampler is given no lr.")
        kernel["lr"] = float(f"{kernel['lr'] * factor:.12g}")
    choices, kind = hydra_config.runtime.choices, config.pop("data_kind")
    if kind["model"] and kind["data"] and kind["model"] != kind["data"]:
        raise SettingError(
            f"model={choices['model']} needs {kind['model']}, and data={choices['data']} is {kind['data']}."
        )
    config["names"] = {group: choices.get(group) for group in ("model", "data", "sampler", "variant")}
    if path := (config.get("data") or {}).get("path"):  # So that the run resumes from any folder.
        config["data"]["path"] = str(Path(str(path)).expanduser().absolute())
    if (config.get("data") or {}).get("collinear", "") is None:
        flat = (config["model"].get("prior") or {}).get(parts.TARGET) == "sgmcmc.Flat"
        config["data"]["collinear"] = "drop" if flat else "keep"
    config["data_dir"] = str(Path(str(config["data_dir"])).expanduser().absolute())
    return config


def is_left_to_auto(config: Config) -> bool:
    """Whether nothing that was typed is meant for a particular length or batch size."""
    sampler, kernel = config["sampler"], config["sampler"].get("kernel") or {}
    given = kernel.get("lr") or any(sampler.get(name) for name in ("schedule", "samples", "control_variates"))
    fixed = config["trainer"]["max_epochs"] or _steps_through_lightning(config["trainer"])
    return kernel.get(parts.TARGET) == "sgmcmc.Auto" and not (given or fixed)


def on_several_devices(trainer: Any) -> bool:
    devices = trainer.get("devices", 1)
    count = devices if isinstance(devices, int | str) else len(devices or [None])
    return count not in (1, "1") or trainer.get("num_nodes", 1) != 1


def _steps_through_lightning(trainer: Any) -> bool:
    """Lightning's own loop runs one chain, so a model's usual number of chains gives way to these options."""
    batching = ("accumulate_grad_batches", "limit_train_batches", "limit_val_batches")
    mixed = "mixed" in str(trainer.get("precision")) or str(trainer.get("precision")) in ("16", "bf16")
    return on_several_devices(trainer) or mixed or any(trainer.get(name) not in (None, 0, 1) for name in batching)


def check(config: Config) -> None:
    """The faults that can be found without importing torch."""
    check_limits(seed=config["seed"])
    if config["seed"] >= 2**32:
        raise SettingError(f"seed must be below 2^32, not {config['seed']}.")
    for length in LENGTHS:
        if config["trainer"][length] is not None:
            check_count(f"trainer.{length}", config["trainer"][length])
    if config["sampler"].get("directory") is not None:
        raise SettingError("sampler.directory is the run's own folder: choose that with hydra.run.dir.")
    for place in ("sampler", "sampler.kernel", "sampler.schedule", "model.prior", "data"):
        settings: Any = config
        for name in place.split("."):
            settings = isinstance(settings, dict) and settings.get(name)
        if isinstance(settings, dict) and parts.TARGET in settings and not is_foreign(settings):
            try:
                check_given(**settings)
            except SettingError as error:
                raise SettingError(f"{place}: {error}") from error
            if place in ("sampler.schedule", "model.prior"):
                call(settings, place)


def save(directory: Path, config: Config) -> None:
    ordered = dict(sorted(config.items(), key=lambda item: item[0] == "names"))  # A cut file then lacks its names.
    text = yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True)
    files.write_text(directory / files.CONFIG, text)


def load(directory: Path, trust: bool) -> Config:
    config = files.read_config(directory)
    if not trust and (foreign := trusting.in_config(config)):
        raise StoreError(
            f"{directory} asks for more than this package's own parts and settings ({foreign}). "
            "If you trust the run, say so: trust=true for train, --trust for the other commands."
        )
    if not Path(config["data_dir"]).exists():  # The run may come from another machine.
        config["data_dir"] = os.environ.get("SGMCMC_DATA", "data")
    return config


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
    checksums = (config.get("schema") or {}).get("checksums")
    if checksums and "checksums" not in (stored.get("schema") or {}) and (directory / files.MANIFEST).exists():
        # Format 1 has only the training split's, in its manifest.
        train = dict(files.leaves(files.read_json(directory / files.MANIFEST))).get("target.data") or checksums["train"]
        stored = stored | {"schema": (stored.get("schema") or {}) | {"checksums": checksums | {"train": train}}}
    if difference := data_difference(stored, config):
        raise DataError(
            f"Cannot resume with different data ({difference}). Give the run the data that it began with, "
            "or start a new run in another folder."
        )


def data_difference(first: Config, second: Config) -> str | None:
    """The first entry of the one's schema that the other's contradicts. A later release may have more entries."""
    before, now = first.get("schema") or {}, second.get("schema") or {}
    names = [name for name in before if name in now]
    was, found = (dict(files.leaves({name: schema[name] for name in names})) for schema in (before, now))
    for key in was | found:
        old, new = was.get(key), found.get(key)
        if old != new and not (isinstance(old, float) and isinstance(new, float) and math.isclose(old, new)):
            entry, _, part = key.partition(".")
            if entry == "checksums":
                return f"the values of the {part} split have changed"
            if entry in ("means", "scales") and "features" in names:
                key = f"the {entry[:-1]} of {before['features'][int(part)]}"
            return f"{key} was {old!r} and is {new!r}"
    return None


def same_length(stored: Config, config: Config) -> bool:
    return all(stored["trainer"][length] == config["trainer"][length] for length in LENGTHS)


def resume_command(command: str, directory: Path, needs_trust: bool) -> str:
    return f"{command} {shlex.quote(f'resume={directory}')}{' trust=true' * needs_trust}"
