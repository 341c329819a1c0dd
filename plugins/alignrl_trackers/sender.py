"""Sending records from a thread, so that a slow or broken tracker never holds up training."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from alignrl_trackers.records import Record

BATCH = 100
PAUSE_SECONDS = 1.0
RETRY_SECONDS = 30.0
TIMEOUT_SECONDS = 60.0
"""How long the end of a run waits for a tracker that takes nothing."""


class Sender:
    """Records leave in order. Those that fail stay queued, and `on_failure` is told once for each outage."""

    def __init__(self, send: Callable[[Sequence[Record]], None], on_failure: Callable[[Exception], None]) -> None:
        self._send, self._on_failure = send, on_failure
        self._queue = deque[Record]()
        self._closing = threading.Event()
        self._is_failing = self._is_complete = False
        self._finish: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._work, name="alignrl-tracker", daemon=True)
        self._thread.start()

    def add(self, record: Record) -> None:
        self._queue.append(record)

    def close(self, finish: Callable[[], None]) -> bool:
        """Send the rest, call `finish`, and return whether all of that worked. It waits while records are leaving."""
        self._finish = finish
        self._closing.set()
        while self._thread.is_alive():
            waiting = len(self._queue)
            self._thread.join(TIMEOUT_SECONDS)
            if len(self._queue) == waiting:
                break
        return self._is_complete

    def _work(self) -> None:
        while not self._closing.wait(RETRY_SECONDS if self._is_failing else PAUSE_SECONDS):
            self._attempt(self._drain)
        is_drained = self._attempt(self._drain)
        self._is_complete = self._attempt(self._finish) and is_drained

    def _drain(self) -> None:
        while batch := [self._queue[at] for at in range(min(len(self._queue), BATCH))]:
            self._send(batch)
            for _ in batch:
                self._queue.popleft()

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            if not self._is_failing:
                self._on_failure(error)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing
