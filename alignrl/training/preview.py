"""A look at a run before it trains: its first iteration is rehearsed in memory, and thrown away."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from alignrl.config.resolve import configure
from alignrl.interfaces.algorithm import Iteration
from alignrl.interfaces.preview import Preview, Problem
from alignrl.interfaces.state import size_in_bytes
from alignrl.report.vocabulary import Vocabulary
from alignrl.run.setup import Setup
from alignrl.system.errors import DoesNotFit, RunError
from alignrl.system.files import plain
from alignrl.system.hardware import peak_memory
from alignrl.system.modes import default_modes
from alignrl.system.terminal import one_line
from alignrl.training.display import Display, headline
from alignrl.training.trainer import CHECKPOINT_SECONDS, measure
from alignrl.training.validation import Validator

TIMING_SECONDS = 2.0
"""How long to go on after the first iteration, which may compile code or only fill a buffer."""
VERDICTS = {
    "ready": "Nothing in this preview stands in the way of training.",
    "doubtful": "The run can train, but read these first:",
    "broken": "Do not train this as it is:",
}


@default_modes()
def preview(
    source: str | Path | Mapping[str, Any] | None = None,
    /,
    *,
    out: str | Path | None = None,
    plugins: Sequence[Any] = (),
    quiet: bool = False,
    **overrides: Any,
) -> Preview:
    """Say whether a run can learn, and what it will cost. It takes what `train` takes, and writes nothing.

    `out` only says which disk the run would use. Wrong input raises `UserError`, as it does in `train`.
    """
    folder = Path(out or "runs").expanduser().absolute()
    config = configure(source, plugins=plugins, **overrides)
    display = Display(Vocabulary.of(config.components().values()), quiet=quiet)
    rehearsal = _Rehearsal(display)
    setup = Setup(config, rehearsal.hear)
    display.console.quiet |= not setup.processes.is_main
    display.show_opening(config)
    found = rehearsal.run(setup, folder)
    for line in _lines(found):
        display.say(line)
    return found


class _Rehearsal:
    def __init__(self, display: Display) -> None:
        self.display, self.preview = display, Preview()
        self.heard: list[str] | None = None
        """What the run has said since it was set up. That goes into the verdict, and is not shown twice."""

    def hear(self, text: str) -> None:
        if self.heard is None:
            self.display.say(text)
        else:
            self.heard.append(text)

    def run(self, setup: Setup, folder: Path) -> Preview:
        self.setup, began = setup, time.perf_counter()
        try:
            with setup.started():
                loading = time.perf_counter() - began
                self.validator = Validator(setup)
                self.validator.plan()
                first, seconds = self._first_iteration()
                training = self._time_training(first, seconds)
                setup.task.preview(first, self.preview)
                setup.algorithm.preview(first, self.preview)
                if metrics := headline(plain(first.metrics), self.display.vocabulary):
                    self.preview.show("First iteration", metrics)
                self._estimate_time(loading, training)
                self._measure_memory()
                self._estimate_disk(folder)
        except DoesNotFit as error:
            self.preview.add(Problem("does not fit", str(error), tuple(error.options), fatal=True))
        except RunError as error:
            self.preview.add(Problem("fails", f"The run would fail. {error}", fatal=True))
        return self.preview

    def _iterate(self, number: int) -> tuple[Iteration, float]:
        """The result, and the seconds that the slowest process took."""
        self.setup.reseed("iteration", number, self.setup.processes.rank)
        began = time.perf_counter()
        result = self.setup.algorithm.iterate(number)
        return result, max(self.setup.processes.gather(time.perf_counter() - began))

    def _first_iteration(self) -> tuple[Iteration, float]:
        self.heard = []
        first, seconds = self._iterate(1)
        warned = {problem.text for problem in self.setup.problems}
        for problem in [*self.setup.problems, *(Problem(text, text) for text in self.heard if text not in warned)]:
            self.preview.add(problem)
        self.preview.figures |= plain(first.metrics)
        return first, seconds

    def _time_training(self, last: Iteration, first_seconds: float) -> float:
        """The seconds that all of the run's iterations should take."""
        total, spent = self.setup.settings.iterations, 0.0
        later: list[float] = []
        # A reward may cost money, so it is not asked about more batches only to time them.
        while not (self.setup.rewards or last.done) and 1 + len(later) < total and spent < TIMING_SECONDS:
            last, seconds = self._iterate(2 + len(later))
            later.append(seconds)
            spent += seconds
        self.iterations = 1 + len(later) if last.done else total
        self.pace = self.preview.figures["seconds"] = fmean(later[len(later) // 2 :]) if later else first_seconds
        return first_seconds + spent + (self.iterations - 1 - len(later)) * self.pace

    def _estimate_time(self, loading: float, training: float) -> None:
        algorithm, preview, every = self.setup.algorithm, self.preview, self.validator.every
        if preview.evaluation_seconds is None and algorithm.evaluates_start:  # others may have no result until the end
            began = time.perf_counter()
            measure(self.setup)
            preview.evaluation_seconds = time.perf_counter() - began
        evaluation, cost = preview.evaluation_seconds or 0.0, algorithm.validation_cost()
        # A validation is at most a whole evaluation, and at most the work that the algorithm counts for it.
        validation = evaluation if cost is None else min(evaluation, cost * self.pace)
        validations = math.ceil(self.iterations / every) if every else 0
        evaluating = evaluation * (1 + algorithm.evaluates_start) + validations * validation
        preview.seconds = loading + training + evaluating
        parts = {"to load": loading, f"for {self.iterations:,} iterations": training, "to evaluate": evaluating}
        preview.show("Cost", f"time    about {_duration(preview.seconds)}: {_itemised(parts, _duration)}")

    def _measure_memory(self) -> None:
        setup, preview = self.setup, self.preview
        preview.memory = max(setup.processes.gather(peak_memory(setup.device)))
        preview.show("Cost", f"memory  {decimal(preview.memory)} on {setup.device}, at this process's peak so far")
        if preview.memory_parts:
            parts = {f"for {name}": size for name, size in preview.memory_parts.items()}
            preview.show("Cost", f"        estimated from the sizes: {_itemised(parts, _size)}")

    def _estimate_disk(self, folder: Path) -> None:
        setup, preview, settings = self.setup, self.preview, self.setup.settings
        model, every = setup.algorithm.export_size(), settings.checkpoint_every
        checkpoint = size_in_bytes([component.state() for component in setup.config.components().values()])
        written = math.ceil(self.iterations / every if every else (preview.seconds or 1) / CHECKPOINT_SECONDS)
        kept = min(written, settings.keep_checkpoints)
        best = size_in_bytes(setup.algorithm.policy_state()) if self.validator.every else 0
        most = model + kept * checkpoint + best
        preview.disk = model if settings.drop_checkpoints else most
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        parts = {"for the model": model, f"for checkpoints{' until it ends' * settings.drop_checkpoints}": most - model}
        preview.show("Cost", f"disk    about {decimal(preview.disk)} and the logs: {_itemised(parts, _size)}")
        if free < most:
            lacking = "the model" if free < model else "the checkpoints beside the model"
            text = f"The disk of {folder} has {decimal(free)} free, which is no room for {lacking}."
            preview.add(Problem("disk full", text, ("--out", "keep_checkpoints"), fatal=free < model))


def _itemised(parts: Mapping[str, float], written: Callable[[float], str]) -> str:
    return ", ".join(f"{written(amount)} {purpose}" for purpose, amount in parts.items() if amount) or "nothing"


def _size(size: float) -> str:
    return decimal(int(size))


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def _lines(found: Preview) -> Iterator[str]:
    """A line break in someone's text is spelled out, so that no text can pass for a heading or a verdict."""
    for heading, lines in found.sections.items():
        yield f"\n{one_line(heading)}"
        yield from (f"  {one_line(line)}" for line in lines)
    yield f"\nVerdict: {found.verdict}. {VERDICTS[found.verdict]}"
    yield from (f"  {'✗' if problem.fatal else '!'} {one_line(problem.text)}" for problem in found.worst_first)
    if found.options:
        yield f"Options to change: {one_line(', '.join(found.options))}"
