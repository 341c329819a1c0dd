"""A look at a run before it trains: its first iteration is rehearsed in memory, and thrown away."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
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
                first, seconds = self._first_iteration()
                self._estimate_time(loading, first, seconds)
                self._estimate_room(folder)
        except DoesNotFit as error:
            self.preview.add(Problem("does not fit", str(error), tuple(error.options), fatal=True))
        except RunError as error:
            self.preview.add(Problem("fails", f"The run fails at its start. {error}", fatal=True))
        return self.preview

    def _iterate(self, number: int) -> tuple[Iteration, float]:
        """The result, and the seconds that the slowest process took."""
        self.setup.reseed("iteration", number, self.setup.processes.rank)
        began = time.perf_counter()
        result = self.setup.algorithm.iterate(number)
        return result, max(self.setup.processes.gather(time.perf_counter() - began))

    def _first_iteration(self) -> tuple[Iteration, float]:
        setup, preview = self.setup, self.preview
        self.heard = []
        first, seconds = self._iterate(1)
        warned = {problem.text for problem in setup.problems}
        for problem in [*setup.problems, *(Problem(text, text) for text in self.heard if text not in warned)]:
            preview.add(problem)
        preview.figures |= plain(first.metrics)
        metrics = headline(preview.figures, self.display.vocabulary)
        setup.task.preview(first, preview)
        setup.algorithm.preview(first, preview)
        if metrics:
            preview.show("First iteration", metrics)
        return first, seconds

    def _estimate_time(self, loading: float, last: Iteration, first_seconds: float) -> None:
        setup, preview, total = self.setup, self.preview, self.setup.settings.iterations
        later: list[float] = []
        spent = 0.0
        # A reward may cost money, so it is asked about one batch only.
        while not (setup.rewards or last.done) and 1 + len(later) < total and spent < TIMING_SECONDS:
            last, seconds = self._iterate(2 + len(later))
            later.append(seconds)
            spent += seconds
        pace = fmean(later[len(later) // 2 :]) if later else first_seconds
        left = 0 if last.done else total - 1 - len(later)
        if preview.evaluation_seconds is None:
            began = time.perf_counter()
            measure(setup)
            preview.evaluation_seconds = time.perf_counter() - began
        training = first_seconds + spent + left * pace
        evaluating = preview.evaluation_seconds * (1 + setup.algorithm.evaluates_start)
        preview.seconds, self.iterations = loading + training + evaluating, 1 + len(later) + left
        preview.figures["iteration_seconds"] = pace
        preview.show(
            "Cost",
            f"time    about {_duration(preview.seconds)}: {_duration(loading)} to load, {_duration(training)} for "
            f"{self.iterations:,} iterations, and {_duration(evaluating)} to evaluate",
        )

    def _estimate_room(self, folder: Path) -> None:
        setup, preview, settings = self.setup, self.preview, self.setup.settings
        preview.memory = max(setup.processes.gather(peak_memory(setup.device)))
        preview.show("Cost", f"memory  {decimal(preview.memory)} on {setup.device}, at this process's peak so far")
        if preview.memory_parts:
            parts = ", ".join(f"{decimal(int(size))} for {name}" for name, size in preview.memory_parts.items())
            preview.show("Cost", f"        from the models' sizes: {parts}")

        model = setup.algorithm.export_size()
        checkpoint = size_in_bytes([component.state() for component in setup.config.components().values()])
        every = settings.checkpoint_every
        written = -(-self.iterations // every) if every else 1 + int((preview.seconds or 0) // CHECKPOINT_SECONDS)
        kept = min(written, settings.keep_checkpoints)
        preview.disk = model + kept * checkpoint
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        preview.show(
            "Cost",
            f"disk    about {decimal(preview.disk)} beside the logs: {decimal(model)} for the model, and "
            f"{kept} × {decimal(checkpoint)} for checkpoints; {decimal(free)} is free",
        )
        if free < preview.disk:
            lacking = "the model" if free < model else "the checkpoints beside the model"
            text = f"The disk of {folder} has {decimal(free)} free, which is no room for {lacking}."
            preview.add(Problem("disk full", text, ("--out", "keep_checkpoints"), fatal=free < model))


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
