"""Every download goes through here: one process at a time, with a timeout, and not at all when offline."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

TIMEOUT = 60  # Seconds of silence from a server.
_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Within this, data that are not on disk are an error at once."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


@contextmanager
def downloading(folder: Path) -> Iterator[None]:
    if _offline.get():
        raise OSError("it is not on disk, and a report downloads nothing")
    folder.mkdir(parents=True, exist_ok=True)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)  # torchvision takes no timeout of its own.
    try:
        with FileLock(folder / ".lock"):  # A sweep's jobs start together.
            yield
    finally:
        socket.setdefaulttimeout(before)
