"""A process that trains a sweep's runs one after another, so that it imports torch and compiles loops only once."""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from alignrl.system.allocator import skip_last_collection, tune_process
from alignrl.system.forking import fork_by_default

if TYPE_CHECKING:
    from alignrl.sweeps.grid import Job

LAST_REPLY_SECONDS = 1
Replies = queue.SimpleQueue[tuple["Worker", str | None]]


def _messages(stream: IO[bytes]) -> Iterator[Any]:
    """Pickles from the pipe between a sweep and its own worker. Secrets go this way, and not in a command line."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), stream:
        while True:
            yield pickle.load(stream)


def _send(stream: IO[bytes], message: Any) -> None:
    with suppress(OSError):  # the other end is gone, which its reader finds out
        stream.write(pickle.dumps(message))
        stream.flush()


class Worker:
    """The sweep's end. After each job, `replies` gets the worker and why the job failed, or None."""

    def __init__(self, replies: Replies) -> None:
        # `multiprocessing` would run the user's script again, and a fork is unsafe once torch has used its threads.
        # In a session of its own, a worker gets each signal once, from the sweep.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path)},
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._listen, args=(replies,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._watch, args=(replies,), daemon=True).start()

    def _listen(self, replies: Replies) -> None:
        assert self._process.stdout
        for reply in _messages(self._process.stdout):
            replies.put((self, reply))

    def _watch(self, replies: Replies) -> None:
        status = self._process.wait()
        self._reader.join(LAST_REPLY_SECONDS)  # a child that the run forked may keep the pipe open
        cause = ". If it ran out of memory, try a smaller --jobs" * (status == -9)
        replies.put((self, f"Its process ended with {'signal' if status < 0 else 'status'} {abs(status)}{cause}."))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, job: Job, folder: Path, plugins: Sequence[Any], threads: int) -> None:
        assert self._process.stdin
        _send(self._process.stdin, (job, folder, plugins, threads))

    def interrupt(self) -> None:
        """Its run takes this as a lone run takes Ctrl-C."""
        self._process.terminate()

    def dismiss(self) -> None:
        """Have it save any run and end."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> None:
        self._process.wait()


def _serve() -> None:
    # The pipes move out of the way of whatever the runs read and print.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    tune_process()
    fork_by_default()
    import torch

    from alignrl.sweeps.running import finish

    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    is_busy = threading.Event()

    def listen() -> None:
        for message in _messages(requests):
            is_busy.set()
            jobs.put(message)
        jobs.put(None)
        if is_busy.is_set():  # the sweep was killed
            os.kill(os.getpid(), signal.SIGTERM)

    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=listen, daemon=True).start()
        home = Path.cwd()
        for job, folder, plugins, threads in iter(jobs.get, None):
            os.chdir(home)
            torch.set_num_threads(threads)
            failure = finish(job, folder, plugins)
            gc.collect()
            is_busy.clear()
            _send(replies, failure)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    skip_last_collection()


if __name__ == "__main__":
    _serve()
