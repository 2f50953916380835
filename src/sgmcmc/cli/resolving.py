"""From Hydra's composed config to a run's own, with what was left open filled in; and its first checks."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from sgmcmc.cli.config import LENGTHS, Config
from sgmcmc.cli.instantiating import call, is_foreign
from sgmcmc.errors import SettingError, check_count, check_number
from sgmcmc.limits import MOST_STEPS, USUAL_ESS, check_given, check_limits
from sgmcmc.runs import parts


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
    del config["swept"]
    if config["model"].get("likelihood", "") is None:  # A `_target_` of the user's own need not take it.
        del config["model"]["likelihood"]
    config["names"] = {name: hydra_config.runtime.choices.get(name) for name in ("model", "data", "sampler", "variant")}
    _settle_length(config, config.pop("tuned"))
    _scale_lr(config["sampler"].get("kernel") or {}, config.pop("lr_factor"))
    _settle_data(config, config.pop("data_kind"))
    return config


def _settle_length(config: Config, tuned: Config) -> None:
    """A run that is given no length takes the model's usual one, or goes on until it has enough effective draws."""
    trainer, sampler = config["trainer"], config["sampler"]
    if any(trainer[length] is not None for length in LENGTHS):
        return
    if tuned["small"] and is_left_to_auto(config):
        trainer["max_steps"], sampler["until_ess"] = MOST_STEPS, sampler["until_ess"] or USUAL_ESS
    else:
        trainer |= {"max_steps": tuned["steps"]} if tuned["steps"] else {"max_epochs": tuned["epochs"]}


def _scale_lr(kernel: Config, factor: float) -> None:
    check_number("lr_factor", factor, above=0)
    if factor != 1:
        if not isinstance(kernel.get("lr"), int | float):
            raise NothingToScale(f"lr_factor={factor} has nothing to multiply: this sampler is given no lr.")
        kernel["lr"] = float(f"{kernel['lr'] * factor:.12g}")


def _settle_data(config: Config, kind: Config) -> None:
    """Paths become absolute, so that the run resumes from any folder."""
    names, data = config["names"], config.get("data") or {}
    if kind["model"] and kind["data"] and kind["model"] != kind["data"]:
        raise SettingError(f"model={names['model']} needs {kind['model']}, and data={names['data']} is {kind['data']}.")
    if data.get("path"):
        data["path"] = str(Path(str(data["path"])).expanduser().absolute())
    if data.get("collinear", "") is None:
        flat = (config["model"].get("prior") or {}).get(parts.TARGET) == "sgmcmc.Flat"
        data["collinear"] = "drop" if flat else "keep"
    config["data_dir"] = str(Path(str(config["data_dir"])).expanduser().absolute())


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
    """These options need Lightning's own loop, where a model's usual number of chains gives way to one."""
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
