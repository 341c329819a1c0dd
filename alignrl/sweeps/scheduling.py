"""Running a sweep's jobs side by side, within the machine's cores and memory."""

import os
import queue
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from alignrl.config.resolve import Config
from alignrl.sweeps.grid import Job
from alignrl.sweeps.progress import Progress
from alignrl.sweeps.worker import Replies, Worker
from alignrl.system.hardware import free_memory

SMALL_RUN_BYTES = 1 << 30
SMALL_RUNS_PER_GPU = 4
POLL_SECONDS = 0.1


def cores() -> int:
    return os.process_cpu_count() or 1


def runs_at_once(configs: Sequence[Config]) -> int:
    """A task that asks for a few threads is small, and leaves room. Any other run uses the whole machine."""
    if not all(threads := [config.task.threads or 0 for config in configs]):
        return 1
    room = min(cores() // max(threads), free_memory(torch.device("cpu")) // SMALL_RUN_BYTES)
    if any(config.settings.device != "cpu" for config in configs) and torch.cuda.is_available():
        room = min(room, SMALL_RUNS_PER_GPU)
    return max(1, room)


def run_in_workers(jobs: Sequence[Job], at_once: int, folder: Path, plugins: Sequence[Any], progress: Progress) -> None:
    """After a signal, wait for the active runs to save themselves, and raise `KeyboardInterrupt`."""
    waiting, replies, workers = list(jobs), Replies(), list[Worker]()
    threads = max(1, min(torch.get_num_threads(), cores() // at_once))
    active: dict[Worker, Job] = {}
    forwarded = 0
    with _counting_signals() as signals:
        try:
            while active or (waiting and not signals):
                while waiting and not signals and len(active) < at_once:
                    worker = next((one for one in workers if one not in active and one.is_alive), None)
                    if worker is None:
                        workers.append(worker := Worker(replies))
                    job = active[worker] = waiting.pop(0)
                    progress.started(job)
                    worker.start(job, folder / job.name, plugins, threads)
                if len(signals) > forwarded:
                    forwarded += 1
                    progress.say("Stopping: each run saves itself after its iteration. Ctrl-C again stops it sooner.")
                    for worker in active:
                        worker.interrupt()
                with suppress(queue.Empty):
                    worker, failure = replies.get(timeout=POLL_SECONDS)
                    if (done := active.pop(worker, None)) and not (signals and failure):
                        progress.ended(done, failure)
        finally:
            for worker in workers:
                worker.dismiss()
    for worker in workers:
        worker.wait()
    if signals:
        raise KeyboardInterrupt


@contextmanager
def _counting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    # A closed terminal needs no handler: when the sweep dies, its workers save their runs.
    usual = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}
    try:
        for number in usual:
            signal.signal(number, lambda number, _: received.append(number))
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
