"""For DDP, Lightning starts the command again for each further rank. Such a process joins the first one's run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RUN = "SGMCMC_WORKER_OF"


def run_to_join() -> Path | None:
    return Path(os.environ[_RUN]) if _RUN in os.environ and int(os.environ.get("LOCAL_RANK", 0)) else None


@contextmanager
def joinable(directory: Path) -> Iterator[None]:
    environment = dict(os.environ)  # Lightning marks the process as a rank, which a sweep's next job is not.
    os.environ[_RUN] = str(directory)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
