"""A run's config as plain data: storing it, loading it, and comparing the data that two describe."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from sgmcmc.cli import trust as trusting
from sgmcmc.errors import StoreError
from sgmcmc.runs import files

Config = dict[str, Any]

LENGTHS = ("max_epochs", "max_steps")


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


def changed_data(directory: Path, stored: Config, config: Config) -> str | None:
    """How the data that were just read for `config` differ from those of the run in `directory`."""
    checksums = (config.get("schema") or {}).get("checksums")
    if checksums and "checksums" not in (stored.get("schema") or {}) and (directory / files.MANIFEST).exists():
        # Format 1 has only the training split's, in its manifest.
        train = dict(files.leaves(files.read_json(directory / files.MANIFEST))).get("target.data") or checksums["train"]
        stored = stored | {"schema": (stored.get("schema") or {}) | {"checksums": checksums | {"train": train}}}
    return data_difference(stored, config)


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
