"""A run's metrics and samples, written with torch's `SummaryWriter`."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from alignrl import RunError, printable

ALWAYS_LOGGED = 1000
"""Past this many iterations, of those quicker than `QUICK_SECONDS` only one in `THINNING` is logged."""
QUICK_SECONDS = 0.01
THINNING = 100
SHOWN_CHARACTERS = 1000


class Logger:
    """One stretch of training, which starts after `done` iterations."""

    def __init__(self, folder: Path, done: int) -> None:
        self.folder = folder
        with self._writing():
            # TensorBoard forgets the steps from `purge_step` on, which an interrupted stretch logged.
            self.writer = SummaryWriter(str(folder), purge_step=done + 1, max_queue=1000)

    def add_iteration(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> None:
        step = metrics["iteration"]
        if step > ALWAYS_LOGGED and metrics["seconds"] < QUICK_SECONDS and step % THINNING:
            return
        with self._writing():
            self._add_scalars(metrics, "", step_key="iteration")
            if samples:
                self.writer.add_text("samples", "\n\n".join(map(_markdown, samples)), step)

    def add_validation(self, metrics: Mapping[str, Any]) -> None:
        with self._writing():
            self._add_scalars(metrics, "validation/", step_key="iteration")

    def add_summary(self, summary: Mapping[str, Any]) -> None:
        with self._writing():
            self._add_scalars(summary, "evaluation/", step_key="iterations")
            self.writer.flush()

    def close(self) -> None:
        with suppress(OSError):  # it must not hide the error that ended the run
            self.writer.close()

    def _add_scalars(self, metrics: Mapping[str, Any], prefix: str, step_key: str) -> None:
        """As one event: the writer opens its file for each, which adds up where an iteration takes milliseconds."""
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        values = [{"tag": prefix + name, "simple_value": value} for name, value in numbers.items() if name != step_key]
        assert self.writer.file_writer is not None
        self.writer.file_writer.add_summary(Summary(value=values), metrics[step_key])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write in {self.folder}: {error}. The run resumes once that is fixed.") from error


def _markdown(sample: Mapping[str, Any]) -> str:
    """TensorBoard renders Markdown, and only inside a code block does text stay text."""
    prompt, completion = str(sample.get("prompt", ""))[-SHOWN_CHARACTERS:], str(sample.get("completion", ""))
    text = printable(f"reward {sample.get('reward')}\n{prompt} ▸{completion[:SHOWN_CHARACTERS]}")
    return "---\n\n" + textwrap.indent(text, "    ", lambda line: True)
