"""Stored runs' models and data, made again for their pictures."""

import json
from pathlib import Path
from typing import Any

from sgmcmc.cli import config as configs
from sgmcmc.cli.building import build_data, build_model
from sgmcmc.errors import DataError


class Rebuilder:
    """Gives a run's module and data. Runs on one data set share it, and data that have changed are refused."""

    def __init__(self, trust: bool) -> None:
        self._trust = trust
        self._read: dict[str, tuple[Any, Any]] = {}  # The data and their schema, by the settings that made them.

    def __call__(self, directory: Path) -> tuple[Any, Any]:
        stored = configs.load(directory, self._trust)
        config, key = dict(stored), json.dumps([stored.get(name) for name in ("data", "data_dir", "schema")])
        if key not in self._read:
            self._read[key] = build_data(config, stored), config.get("schema")
        data, config["schema"] = self._read[key]
        if difference := configs.changed_data(directory, stored, config):
            name = Path(str(stored["data"].get("path", ""))).name or "The data set"
            raise DataError(f"{name} has changed since the run: {difference}.")
        return build_model(config)[0], data
