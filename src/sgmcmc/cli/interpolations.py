"""The functions that the configs call, as in `${run_name:true}`. Importing this file registers them."""

import re
import zlib
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from sgmcmc.errors import check_count

_NOT_IN_NAMES = ("model", "sampler", "experiment", "variant", "swept", "data_dir", "data.path", "init_from")


def run_name(in_sweep: bool, *, _root_: DictConfig) -> str:
    """Model, sampler and the swept values; for a single run, the values that were typed."""
    hydra, choices = _root_.hydra, _root_.hydra.runtime.choices
    swept = {key.lstrip("+") for key in [*_root_.swept.split(","), *(hydra.sweeper.get("params") or {})]}
    parts = [choices.model, choices.sampler]
    if choices.get("variant"):
        parts = [choices.variant.rpartition("/")[2]]
    for override in OmegaConf.to_container(hydra.overrides.task) or []:
        key, _, value = str(override).lstrip("+~").partition("=")
        if (key in swept and key not in ("model", "sampler", "variant")) if in_sweep else key not in _NOT_IN_NAMES:
            parts.append(f"{key.rpartition('.')[2]}={value}")
    old_name = _folder_name("_".join(parts))  # Release 0.1 spelt lists and quotes this way.
    if in_sweep and Path(hydra.sweep.dir, old_name).is_dir():
        return old_name
    name = "_".join(re.sub(r"""[]['\"]""", "", part).replace(",", "+") for part in parts)
    return _folder_name(name, shortened=re.sub(r"=[^=]*/", "=", name))  # A file goes by its name alone.


def _folder_name(name: str, shortened: str = "") -> str:
    """A checksum keeps apart the names that had to be changed."""
    safe = re.sub(r"[^\w.=+-]", "-", shortened or name)[:120]
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def _share(budget: int, chains: int | None) -> int:
    check_count("budget, which a method's chains share,", budget, least=chains or 1)
    return budget // (chains or 1)


OmegaConf.register_new_resolver("run_name", run_name, replace=True)
OmegaConf.register_new_resolver("share", _share, replace=True)
# `${unless:${.epsilon},x}` is x until the user gives the paper's symbol in its place.
OmegaConf.register_new_resolver("unless", lambda other, value: value if other is None else None, replace=True)
