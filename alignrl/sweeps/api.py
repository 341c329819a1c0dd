"""Running a sweep from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from alignrl.config.raw import normalise
from alignrl.config.resolve import Config
from alignrl.report import REPORT, registry_for, save_report
from alignrl.report.groups import Record, flattened, grouped
from alignrl.report.outcomes import TERMINAL_COLUMNS, Outcomes
from alignrl.run.folder import fresh_path
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.sweeps.grid import Job, Source, jobs_of
from alignrl.sweeps.manifest import claimed, name_jobs, record
from alignrl.sweeps.running import OUTPUT, finish
from alignrl.sweeps.scheduling import Demand, Machine, run_in_workers
from alignrl.system.errors import UserError
from alignrl.system.modes import default_modes
from alignrl.system.terminal import console, printable


@dataclass
class Sweep:
    """What a sweep ended with."""

    path: Path
    runs: list[Run]
    """The finished runs, in the grid's order."""
    failed: dict[str, str]
    """Why each of the others failed, by its folder's name."""
    report: Path | None
    """None if no run got as far as starting."""


@default_modes()
def sweep(
    source: Source,
    /,
    grid: Mapping[str, Iterable[Any]],
    *,
    out: str | Path | None = None,
    jobs: int | None = None,
    plugins: Sequence[Any] = (),
    quiet: bool = False,
    **overrides: Any,
) -> Sweep:
    """Train a run for each combination of the grid's values, as in `{"algorithm.alpha": [0.1, 0.5], "seed": range(3)}`.

    The rest is as for `train`. The same call with the same `out` keeps the finished runs and resumes the others.
    `jobs` is how many train at once. With `jobs=1`, or with a Python object as an option, they train in this process.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("A sweep starts its own processes. Start it without torchrun.")
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise UserError(f"jobs is how many runs train at once, so it cannot be {jobs!r}.")
    if not isinstance(grid, Mapping):
        raise UserError('The grid is a dict from options to their values, as in {"seed": [0, 1, 2]}.')
    terminal = console(quiet=quiet)

    def say(text: str) -> None:
        terminal.print(printable(text))

    # Found first, since the user's code may change the working folder.
    stem = Path("runs", f"{Path(source).stem}-sweep" if isinstance(source, str | Path) else "sweep").absolute()
    folder = None if out is None else Path(out).expanduser().absolute()
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    planned = jobs_of(source, grid, overrides, plugins)
    all_jobs, demands = [job for job, _ in planned], [Demand.of(job, config) for job, config in planned]
    _try_small_setups(planned)
    del planned
    folder = folder or fresh_path(stem)
    with claimed(folder):
        given = {*grid, *(part for key in flattened(normalise(overrides)) for part in _with_prefixes(key))}
        left = name_jobs(folder, all_jobs, set(grid), given)
        record(folder, all_jobs, left, set(grid))
        pending = [pair for pair in zip(all_jobs, demands, strict=True) if not _is_finished(folder / pair[0].name)]
        progress = _Progress(folder, len(all_jobs), len(all_jobs) - len(pending), say)
        if left:
            say(f"{len(left)} earlier runs are not in this command. They are kept, and left out of the report.")
        try:
            if (
                jobs == 1
                or len(all_jobs) == 1
                or not _is_plain([plugins, *([j.source, j.overrides] for j in all_jobs)])
            ):
                for job, _ in pending:
                    progress.started(job)
                    progress.ended(job, finish(job, folder / job.name, plugins))
            else:
                run_in_workers(pending, folder, plugins, Machine.here(jobs), progress.started, progress.ended, say)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"Stopped with {progress.done - len(progress.failed)} of {len(all_jobs)} runs finished. "
                f"To go on, give the same command again, with --out {folder}"
            ) from None
        return _concluded(folder, all_jobs, progress.failed, plugins, say)


def _try_small_setups(planned: Sequence[tuple[Job, Config]]) -> None:
    """A mistyped environment shows only when it is opened, which for a small task costs little."""
    tried = set()
    for job, config in planned:
        setting = repr({key: value for key, value in job.options.items() if key != "seed"})
        if config.task.threads is not None and setting not in tried:
            tried.add(setting)
            try:
                with Setup(config).started():
                    pass
            except UserError as error:
                raise UserError(f"With {job.name}: {error}") from None


def _with_prefixes(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_finished(folder: Path) -> bool:
    return (folder / "config.toml").is_file() and Run(folder).finished


def _is_plain(value: Any) -> bool:
    """Whether another process can be given it."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | Path | date)


class _Progress:
    def __init__(self, folder: Path, total: int, done: int, say: Callable[[str], None]) -> None:
        self.folder, self.total, self.done, self.say = folder, total, done, say
        self.failed: dict[str, str] = {}
        kept = f", of which {done} finished earlier" * bool(done)
        say(f"{total} run{'s' * (total > 1)} in {folder}{kept}. Each prints into {OUTPUT} in its own folder.")

    def started(self, job: Job) -> None:
        self.say(f"{'resuming' if (self.folder / job.name / 'config.toml').exists() else 'starting'} {job.name}")

    def ended(self, job: Job, failure: str | None) -> None:
        self.done += 1
        if failure is not None:
            self.failed[job.name] = failure
        self.say(f"{'finished' if failure is None else 'FAILED  '} {job.name} ({self.done}/{self.total})")


def _concluded(
    folder: Path, jobs: Sequence[Job], failed: dict[str, str], plugins: Sequence[Any], say: Callable[[str], None]
) -> Sweep:
    runs = [Run(folder / job.name, plugins=plugins) for job in jobs if (folder / job.name / "config.toml").is_file()]
    problems = [f"{job.name} failed. {failed[job.name]}" for job in jobs if job.name in failed]
    if runs:
        registry = registry_for(runs, plugins)
        registry.problems += problems
        save_report(runs, registry, folder / REPORT)
        outcomes = Outcomes.of(grouped([Record(run, registry) for run in runs]), TERMINAL_COLUMNS)
        for line in ["", *outcomes.lines(), f"The report is {folder / REPORT}"]:
            say(line)
    for problem in problems:
        say(f"\n{problem}")
    if problems:
        say("\nThe same command tries the failed runs again.")
    return Sweep(
        folder, [run for run in runs if run.path.name not in failed], failed, folder / REPORT if runs else None
    )
