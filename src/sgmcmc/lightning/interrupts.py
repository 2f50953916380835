"""SIGTERM, Ctrl-C and a cluster's call to requeue as a request to stop at the next step boundary."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn

STOPPING = (signal.SIGINT, signal.SIGTERM)
REQUEUING = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
REQUEUE_SECONDS = 5.0  # A preempted job gets SIGTERM first, and the call to requeue a moment later.


class Interrupts:
    """On a cluster, Lightning and submitit requeue a job on a signal. Their handlers run once the chain is saved."""

    def __init__(self) -> None:
        self.received = 0
        self._active = threading.current_thread() is threading.main_thread()
        on_cluster = "SLURM_JOB_ID" in os.environ or "SUBMITIT_FOLDER" in os.environ
        numbers = (*STOPPING, *REQUEUING) if on_cluster else STOPPING
        self._before = {number: signal.getsignal(number) for number in numbers} if self._active else {}
        self._requeuers: dict[int, Any] = {}
        self._seen: set[int] = set()
        self.listen()

    def listen(self) -> None:
        """Lightning installs its own handlers, and exits with 0 on SIGTERM; call this again after it has."""
        for number in self._before:
            if number in REQUEUING:
                if not callable(handler := signal.getsignal(number)):
                    continue
                self._requeuers.setdefault(number, handler)
            signal.signal(number, self._handle)

    def stop(self, number: int) -> NoReturn:
        """Exit for the signal `number`, which another rank may have got."""
        self._seen.add(number)
        deadline = time.monotonic() + REQUEUE_SECONDS
        while self._requeuers and number != signal.SIGINT and time.monotonic() < deadline:
            for due in self._seen & self._requeuers.keys():
                self._requeuers[due](due, None)
                self._requeuers[due] = lambda *_: None  # A rank that left now could end the one that requeues.
            time.sleep(0.05)
        raise SystemExit(128 + number)

    def close(self) -> None:
        self._active = False
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Lightning's teardown can put this handler back after `close`. A second Ctrl-C means now.
        if not self._active or self.received == number == signal.SIGINT:
            self.close()
            signal.raise_signal(number)
        self.received = number
        self._seen.add(number)
