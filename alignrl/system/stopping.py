"""Turning Ctrl-C, SIGTERM and SIGHUP into a stop at a point where the run can be saved."""

import functools
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Self

import psutil

from alignrl.system.errors import Stopped

GRACE_SECONDS = 5.0
CHILD_WAIT_SECONDS = 0.5
_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none
_TERMINAL_SIGNALS = [number for number in (signal.SIGINT, _SIGHUP) if number]
"""A terminal sends these to the run's child processes too."""
_SIGNALS = [*_TERMINAL_SIGNALS, signal.SIGTERM]
_in_progress: list[StopRequests] = []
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
        self._replaced: dict[int, Any] = {}
        self._is_finishing = mmap.mmap(-1, 1)  # a flag that forked children see change

    def __enter__(self) -> Self:
        """From here on, a forked child is looked after; see `prepare_child`."""
        _in_progress.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _in_progress:
            _in_progress.remove(self)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            self._replaced = _handlers(_SIGNALS)
        try:
            _install(dict.fromkeys(self._replaced, self._receive))
            yield
        finally:
            self._leave()
            for timer in self._timers:
                timer.cancel()
                if timer.is_alive():
                    timer.join()
            _install(self._replaced)
            self._replaced = {}

    def droppable(self, score: Callable[..., Any]) -> Callable[..., Any]:
        """A reward's `score` that a second signal ends. Rewards run before an iteration has changed anything."""

        @functools.wraps(score)
        def call(*arguments: Any, **columns: Any) -> Any:
            with self.in_reward():
                return score(*arguments, **columns)

        return call

    @contextmanager
    def in_reward(self) -> Iterator[None]:
        was_in_reward, self._in_reward = self._in_reward, True
        try:
            self._drop_if_repeated()
            yield
        finally:
            self._in_reward = was_in_reward
            self._drop_if_repeated()  # a bare `except` may have swallowed it, and made up a score

    @contextmanager
    def saving(self) -> Iterator[None]:
        """No signal cuts this block short."""
        was_saving, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = was_saving

    def _leave(self) -> None:
        """After more than one signal, a child may be what hangs, so it is no longer spared."""
        self._is_leaving, self._is_finishing[0] = True, self.count == 1

    def _drop_if_repeated(self) -> None:
        if self.count > 1:
            self._leave()
            raise Stopped

    def _receive(self, number: int, frame: object) -> None:
        if self.count and number == _SIGHUP:  # a closing terminal and its shell each send one
            return
        self.count, self._is_finishing[0] = self.count + 1, True
        for timer in self._timers:
            timer.cancel()
        if self._in_reward:
            if psutil.Process().children():  # the signal may have ended them too, which would falsify the scores
                self.count += 1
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
        if hasattr(signal, "pthread_kill") and signal.SIGTERM in self._replaced:
            timer = threading.Timer(GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
            self._timers.append(timer)
            timer.start()

    def prepare_child(self) -> None:
        """A child ends when it is told to, but outlives a Ctrl-C that asks the run to finish its iteration."""
        _install(self._replaced)
        usual = _handlers(_TERMINAL_SIGNALS)

        def receive(number: int, frame: object) -> None:
            time.sleep(CHILD_WAIT_SECONDS)
            if not self._is_finishing[0]:
                _install(usual)
                signal.raise_signal(number)

        _install(dict.fromkeys(usual, receive))


def waiting_for_reward() -> AbstractContextManager[None]:
    """A block that a second signal ends, as it ends a reward's `score`."""
    listening = [requests for requests in _in_progress if requests._replaced]
    is_main = threading.current_thread() is threading.main_thread()
    return listening[-1].in_reward() if listening and is_main else nullcontext()


def _handlers(numbers: Iterable[int]) -> dict[int, Any]:
    """Those that may be replaced. One that was set from C could not be put back, and `nohup` ignores SIGHUP."""
    found = {number: signal.getsignal(number) for number in numbers}
    return {
        n: handler for n, handler in found.items() if handler is not None and (n, handler) != (_SIGHUP, signal.SIG_IGN)
    }


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _block_signals() -> None:
    """Python forgets a signal that reaches a new child before it has run any code, so have the kernel hold it."""
    _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _in_progress else None


def _unblock_signals() -> None:
    if getattr(_before_fork, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def _start_child() -> None:
    while _in_progress:
        _in_progress.pop().prepare_child()
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_start_child)
