"""One run on several devices: a process for each, started and watched from here.

Lightning's own launcher would repeat the whole command for each rank, and kill the command when a rank fails.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from sgmcmc.cli.messages import explained
from sgmcmc.errors import SgmcmcError

GRACE_SECONDS = 10  # After a rank has failed, for the others to say why and save.


def run_on(count: int, work: Callable[[], object]) -> None:
    """Call `work` in so many processes. Raises what the first of them raised, and leaves none behind."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    received: list[int] = []
    ranks: list[subprocess.Popen] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for rank in ranks:
            rank.terminate()  # A terminal has sent them its Ctrl-C, and a second would stop them unsaved.

    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        (folder / "work").write_bytes(pickle.dumps(work))
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            cleanup.callback(signal.signal, number, signal.signal(number, forward))
        command = [sys.executable, "-P", "-m", __name__, str(folder)]
        for index in range(count):
            environment = shared | {"LOCAL_RANK": str(index)}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)))
            cleanup.callback(ranks[-1].kill)
        statuses = _wait(ranks)
        faults = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("fault-*"))]
    if fault := next((fault for fault in faults if isinstance(fault, SgmcmcError)), None):
        raise fault
    if received or statuses[0] in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        raise SystemExit(128 + received[0] if received else statuses[0])
    if killed := [index for index, status in enumerate(statuses) if status and status < 0]:
        raise SgmcmcError(f"Rank {killed[0]} was killed, perhaps for want of memory. The last checkpoint is kept.")
    if any(statuses):
        raise RuntimeError(f"A rank failed.\n{faults[0] if faults else statuses}")


def _wait(ranks: list[subprocess.Popen]) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)
    return statuses


def _end_with_parent() -> None:
    os.read(0, 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


def _serve(folder: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        with explained():
            pickle.loads((folder / "work").read_bytes())()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:  # The other ranks then fail for the loss of this one, so the parent picks the cause.
        fault = error if isinstance(error, SgmcmcError) else traceback.format_exc()
        (folder / f"fault-{time.time_ns()}-{os.getpid()}").write_bytes(pickle.dumps(fault))
        sys.exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
