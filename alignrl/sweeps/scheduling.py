"""Running a sweep's jobs side by side, within the machine's cores and memory."""

import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from alignrl.config.resolve import Config
from alignrl.sweeps.grid import Job
from alignrl.sweeps.worker import Replies, Worker

SMALL_RUN_BYTES = 1 << 30
"""What a small run is taken to need until one has been measured."""
MEMORY_MARGIN = 1.3
SMALL_RUNS_PER_GPU = 4
POLL_SECONDS = 0.1
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Demand:
    """What is known of a run's needs before it starts."""

    threads: int | None
    """Set for a small run, whose task says how many it wants."""
    on_gpu: bool
    size: str
    """Runs that agree in this are taken to need the same memory."""

    @classmethod
    def of(cls, job: Job, config: Config) -> "Demand":
        device = config.settings.device
        sized = [
            item
            for item in job.options.items()
            if item[0].partition(".")[0] in ("task", "reward", "value", "precision") or item[0].endswith(".name")
        ]
        return cls(config.task.threads, torch.cuda.is_available() if device == "auto" else device != "cpu", repr(sized))


@dataclass
class Machine:
    """Decides which run may start, and on how many threads."""

    cores: int
    threads: int
    """What a lone run would use."""
    memory: int
    limit: int | None = None
    """The user's own number of runs at once, which replaces all estimates."""
    peaks: dict[str, int] = field(default_factory=dict)
    """The most memory that a finished run took, by `Demand.size`."""

    @classmethod
    def here(cls, limit: int | None) -> "Machine":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory = int(psutil.virtual_memory().available)
        for path in CONTAINER_LIMITS:
            with suppress(OSError, ValueError):  # no such file, or no limit
                memory = min(memory, int(path.read_text()) - psutil.Process().memory_info().rss)
        return cls(cores, torch.get_num_threads(), memory, limit)

    def _bytes(self, demand: Demand) -> float:
        """A large run whose like has not been measured may need everything."""
        if demand.size in self.peaks:
            return MEMORY_MARGIN * self.peaks[demand.size]
        return SMALL_RUN_BYTES if demand.threads else self.memory

    def admit(self, demand: Demand, active: Sequence[tuple[Demand, int]], waiting: int) -> int | None:
        """The threads for a run beside the active ones and theirs, or None if it must wait. `waiting` counts it too."""
        if self.limit:
            at_once = min(self.limit, len(active) + waiting)
            return None if len(active) >= self.limit else demand.threads or self._share(at_once)
        room = max(1, int(self.memory // max(1, self._bytes(demand))))
        if demand.on_gpu:
            room = min(room, SMALL_RUNS_PER_GPU if demand.threads else 1)
        threads = demand.threads or self._share(min(room, len(active) + waiting))
        fits = (
            len(active) < room
            and sum(used for _, used in active) + threads <= self.cores
            and sum(self._bytes(other) for other, _ in active) + self._bytes(demand) <= self.memory
        )
        return threads if fits or not active else None

    def _share(self, runs: int) -> int:
        return max(1, min(self.threads, self.cores // runs))


@dataclass
class _Active:
    job: Job
    demand: Demand
    threads: int
    peak: int = 0


def run_in_workers(
    jobs: Sequence[tuple[Job, Demand]],
    folder: Path,
    plugins: Sequence[Any],
    machine: Machine,
    started: Callable[[Job], None],
    ended: Callable[[Job, str | None], None],
    say: Callable[[str], None],
) -> None:
    """After a signal, wait for the active runs to save themselves, and raise `KeyboardInterrupt`."""
    waiting, replies, workers = list(jobs), Replies(), list[Worker]()
    active: dict[Worker, _Active] = {}
    forwarded = 0
    with _counting_signals() as signals:
        try:
            while active or (waiting and not signals):
                idle = [worker for worker in workers if worker not in active and worker.is_alive]
                if waiting and not signals:
                    job, demand = waiting[0]
                    if threads := machine.admit(demand, [(a.demand, a.threads) for a in active.values()], len(waiting)):
                        if not idle:
                            workers.append(Worker(replies))
                        worker = idle[0] if idle else workers[-1]
                        worker.start(job, folder / job.name, plugins, threads)
                        active[worker] = _Active(job, demand, threads)
                        started(waiting.pop(0)[0])
                        continue
                if len(signals) > forwarded:
                    forwarded += 1
                    say("Stopping: each run saves itself after its iteration. Press Ctrl-C again to stop sooner.")
                    for worker in active:
                        worker.interrupt()
                for worker, run in active.items():
                    run.peak = max(run.peak, worker.memory())
                with suppress(queue.Empty):
                    worker, failure = replies.get(timeout=POLL_SECONDS)
                    if (done := active.pop(worker, None)) and not (signals and failure):
                        if failure is None:
                            machine.peaks[done.demand.size] = max(done.peak, machine.peaks.get(done.demand.size, 0))
                        ended(done.job, failure)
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
