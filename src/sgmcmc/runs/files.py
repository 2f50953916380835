"""A run folder's file names, and writing to it safely. Imports no torch."""

import json
import math
import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from sgmcmc.errors import StoreError
from sgmcmc.runs import parts

CHECKPOINT = "resume.ckpt"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
MOST_VALUES = 10**6  # In a config. YAML's aliases let a few lines stand for billions.


class _JsonValues(yaml.SafeLoader):
    """Reads the values that JSON has, and no others."""

    yaml_constructors = {  # noqa: RUF012
        tag: constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.rpartition(":")[2] in ("null", "bool", "int", "float", "str", "seq", "map")
    }


def runs_in(directory: Path) -> list[Path]:
    """The runs of a sweep's folder, or else the folder itself."""
    if (directory / "samples").is_dir():
        return [directory]
    return sorted(path.parents[1] for path in directory.glob("*/samples/manifest.json")) or [directory]


def write_atomically(path: Path, write: Callable[[Path], object], *failures: type[Exception]) -> None:
    """Whenever the process dies, `path` is either whole or as it was before."""
    partial = path.with_name(f".{path.name}.partial")
    caught: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except caught as error:
        if partial.exists():
            partial.unlink()
        raise StoreError(
            f"Cannot write {path} ({error}). What was saved before is whole: make room, then resume."
        ) from error


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(_finite(value), indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StoreError(f"{path} is missing or damaged ({error}).") from error


def read_config(directory: Path) -> dict[str, Any]:
    if not (directory / CONFIG).exists():
        fault = f"it has no {CONFIG}" if directory.is_dir() else "there is no such folder"
        raise StoreError(f"{directory} is not a run made on the command line: {fault}.")
    try:
        config = yaml.load((directory / CONFIG).read_bytes(), _JsonValues)
        if any(islice(nodes(config), MOST_VALUES, None)):
            raise ValueError(f"it has over {MOST_VALUES:,} values")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = getattr(error, "problem", None) or error
        raise StoreError(f"{directory / CONFIG} is damaged, or holds more than plain values ({reason}).") from error
    if not isinstance(config, dict) or "names" not in config:
        raise StoreError(f"{directory / CONFIG} is not a run's config.")
    return parts.with_names(config)


def nodes(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A config and everything in it, under dotted keys."""
    yield key, value
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from nodes(part, f"{key}.{name}" if key else str(name))


def leaves(config: Any) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in nodes(config) if not isinstance(value, dict | list))


def lock(directory: Path) -> BaseFileLock:
    """Take the right to write a run. It nests within a process, and ends with the process."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        held = FileLock(directory.resolve() / ".lock", is_singleton=True)
        held.acquire(timeout=0)
    except Timeout:
        raise StoreError(f"Another process is writing {directory}: wait for it or stop it.") from None
    except OSError as error:
        raise StoreError(f"Cannot write to {directory} ({error}): choose another folder.") from error
    return held


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
