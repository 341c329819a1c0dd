"""Replaying a step as a CUDA graph. Python takes ten times as long to launch a small model's kernels as they run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass
class _Recorder:
    stream: torch.cuda.Stream
    last: torch.cuda.CUDAGraph | None = None
    """Kept so that the next graph can take over its memory, which torch would otherwise hold until it ran out."""


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))


@contextmanager
def _beside(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on another stream, in order with the current one. The default stream cannot be recorded."""
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def refusing_syncs() -> Iterator[None]:
    """Raise an error if the host waits for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Replayed:
    """Calls `step` once as it is, and from then on replays its kernels. It must read and write the same tensors.

    Each call overwrites the last one's result, and a newer graph on the device ends this one's use.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self.step, self.recorder = step, _recorder(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_warm = False

    def __call__(self) -> Tensor:
        if not self.is_warm:
            self.is_warm = True
            # A step that waits for the GPU cannot be recorded, and to fail while recording would spoil the stream.
            with _beside(self.recorder.stream), refusing_syncs():
                return self.step()
        if self.graph is None:
            self.graph = self.recorder.last = self._record()
        self.graph.replay()
        return self.result

    def _record(self) -> torch.cuda.CUDAGraph:
        """Not by `torch.cuda.graph`, which would give back all cached memory in every iteration."""
        graph, last = torch.cuda.CUDAGraph(), self.recorder.last
        with _beside(self.recorder.stream):
            graph.capture_begin(pool=last.pool() if last else None, capture_error_mode="thread_local")
            try:
                self.result = self.step()
            finally:
                graph.capture_end()
        return graph
