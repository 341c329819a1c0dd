"""Turning Ctrl-C, SIGTERM and SIGHUP into a stop at a point where the run can be saved."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from alignrl.errors import Stopped

GRACE_SECONDS = 5.0
_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none
_host_handlers: list[dict[int, Any]] = []
"""What each run in progress has replaced, the outermost first."""
_before_fork = threading.local()


class StopRequests:
    """The first signal lets the iteration finish. A second one drops it at a reward, and a third stops at once.

    After `GRACE_SECONDS` the first counts as repeated, since a scheduler asks only once, and so does a second Ctrl-C.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.count = 0
        self._in_reward = self._is_saving = self._is_leaving = False
        self._timers: list[threading.Timer] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if _SIGHUP and signal.getsignal(_SIGHUP) != signal.SIG_IGN:  # `nohup` asks to outlive the terminal
            numbers.append(_SIGHUP)
        # A handler that was set from C reads as None, and could not be put back.
        replaced: dict[int, Any] = {n: handler for n in numbers if (handler := signal.getsignal(n)) is not None}
        _host_handlers.append(replaced)
        try:
            _install(dict.fromkeys(replaced, self._receive))
            yield
        finally:
            self._is_leaving = True
            for timer in self._timers:
                timer.cancel()
                timer.join()
            _install(replaced)
            del _host_handlers[-1:]

    def droppable(self, score: Callable[..., Any]) -> Callable[..., Any]:
        """A reward's `score` that a second signal ends. Rewards run before an iteration has changed anything."""

        @functools.wraps(score)
        def call(*arguments: Any, **columns: Any) -> Any:
            self._in_reward = True
            try:
                self._drop_if_repeated()
                return score(*arguments, **columns)
            finally:
                self._in_reward = False
                self._drop_if_repeated()  # a bare `except` may have swallowed it, and made up a score

        return call

    @contextmanager
    def saving(self) -> Iterator[None]:
        """No signal cuts this block short."""
        was_saving, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = was_saving

    def _drop_if_repeated(self) -> None:
        if self.count > 1:
            self._is_leaving = True
            raise Stopped

    def _receive(self, number: int, frame: object) -> None:
        if self.count and number == _SIGHUP:  # a closing terminal and its shell each send one
            return
        self.count += 1
        for timer in self._timers:
            timer.cancel()
        if self._in_reward:
            self._drop_if_repeated()
        if self._is_saving or self._is_leaving:
            return
        if self.count > 2:
            raise KeyboardInterrupt("Stopped. `alignrl resume` goes on from the last checkpoint.")
        if self.count == 1 or number == signal.SIGINT:
            self._repeat_later()
            with suppress(RuntimeError):  # the signal came in the middle of another write
                self._say(
                    "Stopping after this iteration. Press Ctrl-C again to stop sooner."
                    if self.count == 1
                    else f"Stopping within {GRACE_SECONDS:g} seconds, saved or not. Press Ctrl-C again to stop now."
                )

    def _repeat_later(self) -> None:
        if hasattr(signal, "pthread_kill") and signal.getsignal(signal.SIGTERM) == self._receive:
            timer = threading.Timer(GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
            timer.start()
            self._timers.append(timer)


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _block_signals() -> None:
    """Python forgets a signal that reaches a new child before it has run any code, so have the kernel hold it."""
    _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _host_handlers[0]) if _host_handlers else None


def _unblock_signals() -> None:
    if getattr(_before_fork, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def _give_child_host_handlers() -> None:
    """A child of a reward or an environment must end when it is told to."""
    while _host_handlers:
        _install(_host_handlers.pop())
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_give_child_host_handlers
    )
