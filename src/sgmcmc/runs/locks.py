"""One writer at a time for a run folder."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from sgmcmc.errors import StoreError
from sgmcmc.runs.files import cannot_write, make_folder


def lock(directory: Path) -> BaseFileLock:
    """Take the right to write a run. It nests within a process, and ends with the process."""
    path = directory.resolve() / ".lock"
    try:
        make_folder(path.parent)
        try:
            held: BaseFileLock = FileLock(path, is_singleton=True)
            held.acquire(timeout=0)
        except (NotImplementedError, OSError) as error:
            if getattr(error, "errno", errno.ENOSYS) not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            held = SoftFileLock(path := path.with_name(".lock-held"), is_singleton=True)  # The mount has no flock.
            held.acquire(timeout=0)
    except Timeout:
        raise StoreError(
            f"Another process is writing {directory}: wait for it or stop it. If it was killed, on a file system "
            f"without flock, delete {path}."
        ) from None
    except OSError as error:
        raise cannot_write(directory, error) from error
    return held
