"""A run folder's files: their names, writing them atomically, and reading them with checks. Imports no torch."""

import errno
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from sgmcmc.errors import StoreError
from sgmcmc.runs import parts

CHECKPOINT = "resume.ckpt"
CONFIG = "config.yaml"
MANIFEST = "samples/manifest.json"
SUMMARY = "summary.json"
SWEEP = "sweep.json"
MOST_VALUES = 10**6  # In a config. YAML's aliases let a few lines stand for billions.
_CONFIG_ENTRIES = {
    **{"seed": int, "data_dir": str, "init_from": str | None, "model": dict, "sampler": dict},
    **{f"trainer.{length}": int | None for length in ("max_epochs", "max_steps")},
    **{f"names.{group}": str | None for group in ("model", "data", "sampler", "variant")},
}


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
    return sorted(path.parents[1] for path in directory.glob(f"*/{MANIFEST}")) or [directory]


def write_atomically(path: Path, write: Callable[[Path], object], *failures: type[Exception]) -> None:
    """Whenever the process or the machine stops, `path` is either whole or as it was before."""
    partial = path.with_name(f".{path.name}.partial")
    caught: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        make_folder(path.parent)
        partial.unlink(missing_ok=True)  # One that came with the folder may be a link to another file.
        partial.touch()
        mode = partial.stat().st_mode
        write(partial)
        if partial.stat().st_mode != mode:  # safetensors ignores the umask.
            partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _sync(path.parent)
    except caught as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from error


def cannot_write(path: object, error: Exception) -> StoreError:
    full = getattr(error, "errno", None) in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cure = "What was saved before is whole: make room, then resume." if full else "Choose another place."
    return StoreError(f"Cannot write {path} ({getattr(error, 'strerror', None) or error}). {cure}")


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    """A new name survives a power cut only once its folder is on disk. Windows and some mounts offer no way."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(_finite(value), indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise cannot_read(path, error) from error


def cannot_read(path: Path, reason: object) -> StoreError:
    if isinstance(reason, PermissionError):
        return StoreError(f"You have no permission to read {path}: ask its owner to run chmod -R a+rX on the run.")
    return StoreError(f"{path} is missing or damaged ({reason}): copy it again.")


def verify_checkpoint(path: Path) -> None:
    """torch.save writes a checksum for each tensor, unless told not to, and torch.load never reads it."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise cannot_read(path, "its contents do not match its checksum")


def check_entries(path: Path, value: Any, kinds: dict[str, Any]) -> None:
    """Refuse a file that lacks one of these dotted keys, or holds something of another kind under it."""
    found = {key: entry for key, entry in nodes(value) if key in kinds}
    for key, kind in kinds.items():
        if key not in found or not isinstance(found[key], kind):
            raise cannot_read(path, f"it has no valid {key}")


def read_config(directory: Path) -> dict[str, Any]:
    if not (directory / CONFIG).exists():
        fault = f"it has no {CONFIG}" if directory.is_dir() else "there is no such folder"
        fault = "it is a file, so give its folder" if directory.is_file() else fault
        raise StoreError(f"{directory} is not a run made on the command line: {fault}.")
    try:
        text = (directory / CONFIG).read_bytes()
        config = yaml.load(text, _JsonValues)
        if any(islice(nodes(config), MOST_VALUES, None)):
            raise ValueError(f"it has over {MOST_VALUES:,} values")
        if not text.endswith(b"\n"):
            raise ValueError("its last line is cut")
    except yaml.constructor.ConstructorError as error:
        raise StoreError(f"{directory / CONFIG} holds more than plain values ({error.problem}).") from error
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise cannot_read(directory / CONFIG, getattr(error, "problem", error)) from error
    check_entries(directory / CONFIG, config, _CONFIG_ENTRIES)
    return parts.with_names(config)


def nodes(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A config and everything in it, under dotted keys."""
    yield key, value
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from nodes(part, f"{key}.{name}" if key else str(name))


def leaves(config: Any) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in nodes(config) if not isinstance(value, dict | list))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
