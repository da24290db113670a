"""Holds SIGTERM and Ctrl-C back until all ranks are between the same two updates, and have saved."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Any

from mnmt.support.world import World


class StopSignals:
    """Within its block, a signal is only noted. At the block's end, it takes effect on every rank.

    That effect is the handler that the program had before, such as Python's, which raises KeyboardInterrupt. If there
    was none, or it returns, the process exits with the shell's status for the signal, which is 143 for SIGTERM.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self._received = 0  # a signal's number, or 0: on this rank,
        self._agreed = 0  # and on any rank, as of the last poll
        self._earlier_handlers: dict[int, Any] = {}

    @property
    def must_stop(self) -> bool:
        """Whether any rank had been sent a signal by the last `poll`. It is the same on all ranks."""
        return self._agreed != 0

    def poll(self) -> None:
        """Asks the other ranks, which must all call this. It does not wait for a GPU."""
        self._agreed = self.world.largest(self._received)

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # None is a handler that is not Python's
                self._earlier_handlers[number] = signal.signal(number, self._note)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if error is not None:
            return
        self.poll()
        if self.must_stop:
            handler = signal.getsignal(self._agreed)
            if callable(handler):
                handler(self._agreed, None)
            raise SystemExit(128 + self._agreed)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = number
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(number, self._earlier_handlers[number])
