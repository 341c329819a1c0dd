"""Waiting for coroutines from ordinary code, also where the caller runs an event loop of its own."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache
from typing import Any

from alignrl.system.stopping import waiting_for_reward

POLL_SECONDS = 0.1
"""A signal that reaches another thread does not end the main thread's wait."""


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, since a client works only on the loop that it was first used on."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it has it as its result
                loop.run_forever()

    threading.Thread(target=serve, name="alignrl-event-loop", daemon=True).start()
    return loop


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def run_concurrently(awaitables: Sequence[Awaitable[Any]]) -> dict[int, Future[Any]]:
    """Await rewards side by side, until all have finished or one has failed. Returns the finished ones by index.

    The others are cancelled. They run on one event loop in a background thread, and a run can stop during the wait.
    """
    futures = [asyncio.run_coroutine_threadsafe(_awaited(one), _loop(os.getpid())) for one in awaitables]
    try:
        with waiting_for_reward():
            while True:
                done = {at: future for at, future in enumerate(futures) if future.done()}
                if len(done) == len(futures) or any(one.cancelled() or one.exception() for one in done.values()):
                    return done
                wait({*futures} - {*done.values()}, POLL_SECONDS, FIRST_COMPLETED)
    finally:
        for future in futures:
            future.cancel()
