"""SIGTERM and Ctrl-C as a request to stop at the next step boundary."""

import signal
import threading
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self.received = 0
        self._open = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in SIGNALS} if self._open else {}
        self.listen()

    def listen(self) -> None:
        """Lightning installs its own SIGTERM handler, which exits with 0; call this again after it has."""
        for number in self._before:
            signal.signal(number, self._handle)

    def close(self) -> None:
        self._open = False
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Lightning's teardown can put this handler back after `close`. A second Ctrl-C means now.
        if not self._open or self.received == number == signal.SIGINT:
            self.close()
            signal.raise_signal(number)
        self.received = number
