"""A run folder's samples on disk, in the format of docs/run-format.md."""

import os
import uuid
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgmcmc.errors import StoreError
from sgmcmc.functional import Tensors
from sgmcmc.runs.files import CHECKPOINT, cannot_read, check_entries, read_json, write_atomically, write_json

FORMAT = 2
SHARD_BYTES = 2**21  # A shard is closed once it reaches this size, so a larger draw has one to itself.
GROUP = 256  # Samples evaluated together.
_MANIFEST_ENTRIES = {
    "id": str,
    "quantities": list,
    "target.parameters": dict,
    "chains": int,
    "steps": int,
    "draws": int,
}


class Reader:
    """The draws that are whole on disk. Keys are `parameter/`, `buffer/`, `quantity/` or `draw/` and a name."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.folder = self.directory / "samples"
        if not (self.folder / "manifest.json").is_file():
            raise StoreError(f"{self.directory} is not a run folder: it has no samples/manifest.json.")
        self.manifest = read_json(self.folder / "manifest.json")
        check_entries(self.folder / "manifest.json", self.manifest, {"format": int})
        if self.manifest["format"] > FORMAT:
            raise StoreError(
                f"{self.directory} has format {self.manifest['format']} and this release reads up to "
                f"{FORMAT}: upgrade lightning-sgmcmc."
            )
        check_entries(self.folder / "manifest.json", self.manifest, _MANIFEST_ENTRIES)
        self._verify(self.folder / "fixed.safetensors")
        self.shards: list[tuple[Path, range]] = []
        for path in sorted(path for path in self.folder.iterdir() if path.match("draws-*.safetensors")):
            if path != self._next_path():
                raise StoreError(f"{self._next_path()} is missing: copy the whole run folder.")
            self._verify(path, "draw/step", *(f"parameter/{name}" for name in self.manifest["target"]["parameters"]))
            self._register(path, len(_load(path, lambda key: key == "draw/step")["draw/step"]))

    @property
    def count(self) -> int:
        """Draws for each chain."""
        return self.shards[-1][1].stop if self.shards else 0

    def fixed(self, wanted: Callable[[str], bool] = bool) -> Tensors:
        """Frozen parameters, and the buffers as they were at the start."""
        return _load(self.folder / "fixed.safetensors", wanted)

    def held_out(self) -> Tensor | None:
        """A finished network's NLLs of some validation data, [chain, draw, datum], by which pooled runs are judged."""
        if not (path := self.folder / "held-out.safetensors").exists():
            return None
        self._verify(path, "nll")
        return _load(path)["nll"]

    def column(self, key: str) -> Tensor:
        """Every draw of one key; the draw is the first axis."""
        return torch.cat([_load(path, key.__eq__)[key] for path, _ in self.shards])

    def states(self, wanted: range | None = None) -> Iterator[Tensors]:
        """The wanted draws' samples in groups of bounded size: the module's tensors that may differ from `fixed`.

        The first axis runs over draws and, within a draw, over chains. By default, the last draw alone.
        """
        wanted = range(self.count)[-1:] if wanted is None else wanted
        for path, draws in self.shards:
            if inside := wanted[bisect_left(wanted, draws.start) : bisect_left(wanted, draws.stop)]:
                part = slice(inside.start - draws.start, inside[-1] + 1 - draws.start, inside.step)
                tensors = _load(path, lambda key: key.startswith(("parameter/", "buffer/")))
                step = max(1, GROUP // self.manifest["chains"])
                groups = {key.partition("/")[2]: tensor[part].split(step) for key, tensor in tensors.items()}
                for group in zip(*groups.values(), strict=True):
                    yield {name: tensor.flatten(0, 1) for name, tensor in zip(groups, group, strict=True)}

    def _verify(self, path: Path, *keys: str) -> None:
        """Format 1 has no checksums, except in shards that were added to it since."""
        with _opened(path) as file:
            if missing := set(keys) - set(file.keys()):
                raise cannot_read(path, f"it has no {min(missing)}")
            stored = (file.metadata() or {}).get("crc32")
            if (stored or self.manifest["format"] > 1) and stored != _checksum(file.keys(), file.get_tensor):
                raise cannot_read(path, "its contents do not match its checksum")

    def _next_path(self) -> Path:
        return self.folder / f"draws-{self.count:09d}.safetensors"

    def _register(self, path: Path, count: int) -> None:
        self.shards.append((path, range(self.count, self.count + count)))


class Writer(Reader):
    """Appends draws to a run. Nothing on disk is ever removed or replaced by another draw."""

    def __init__(self, directory: Path, unpack: Callable[[Tensors], Tensors] = dict) -> None:
        """`unpack` turns a stack of appended draws into a shard's keys."""
        super().__init__(directory)
        self.unpack = unpack
        self._pending: list[Tensors] = []

    def append(self, index: int, draw: Tensors) -> None:
        if index < self.count:
            return  # A resumed run passes again over the draws made after its checkpoint.
        self._pending.append(draw)
        if len(self._pending) * sum(tensor.nbytes for tensor in draw.values()) >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            stacked = {key: torch.stack([draw[key] for draw in self._pending]).cpu() for key in self._pending[0]}
            _save(self._next_path(), self.unpack(stacked))
            self._register(self._next_path(), len(self._pending))
            self._pending.clear()

    def save_held_out(self, nll: Tensor) -> None:
        _save(self.folder / "held-out.safetensors", {"nll": nll})

    def update_manifest(self, **entries: Any) -> None:
        self.manifest |= entries
        write_json(self.folder / "manifest.json", self.manifest)


def create(directory: Path, manifest: dict[str, Any], fixed: Tensors) -> None:
    folder = directory / "samples"
    if any(folder.glob("draws-*")) or (directory / CHECKPOINT).exists():
        raise StoreError(
            f"{directory} already holds a run. Choose another directory, or continue that run with "
            f"ckpt_path='{directory / CHECKPOINT}'."
        )
    _save(folder / "fixed.safetensors", fixed)
    write_json(folder / "manifest.json", {"format": FORMAT, "id": uuid.uuid4().hex, **manifest})


def _save(path: Path, tensors: Tensors) -> None:
    own, seen = {}, set()
    for key, tensor in tensors.items():  # safetensors refuses shared memory, but a backbone is too large to copy.
        tensor = tensor.detach().cpu()
        storage = tensor.untyped_storage()
        is_alone = (
            tensor.is_contiguous() and storage.nbytes() == tensor.nbytes > 1024 and storage.data_ptr() not in seen
        )
        own[key] = tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(own[key].data_ptr())
    metadata = {"crc32": _checksum(own, own.__getitem__)}
    write_atomically(path, lambda partial: save_file(own, partial, metadata), SafetensorError)


def _checksum(keys: Iterable[str], tensor_of: Callable[[str], Tensor]) -> str:
    """Of each tensor's name, type, shape and bytes. One tensor at a time is in memory."""
    value = 0
    for key in sorted(keys):
        tensor = tensor_of(key)
        value = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), value)
        if tensor.numel():
            value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _load(path: Path, wanted: Callable[[str], bool] = bool) -> Tensors:
    with _opened(path) as file:
        return {key: file.get_tensor(key) for key in file.keys() if wanted(key)}  # noqa: SIM118


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        path.open("rb").close()  # safetensors says of any file that it cannot open that there is none.
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise cannot_read(path, error) from error
