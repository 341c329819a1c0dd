"""Running a sweep from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from alignrl.config.resolve import Config
from alignrl.report import REPORT, registry_for, save_report
from alignrl.report.groups import Record, grouped
from alignrl.report.outcomes import TERMINAL_COLUMNS, Outcomes
from alignrl.run.folder import fresh_path
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.run.sweep_folder import has_started, runs_at
from alignrl.sweeps.grid import Job, Source, jobs_of
from alignrl.sweeps.manifest import claimed
from alignrl.sweeps.progress import Progress
from alignrl.sweeps.running import OUTPUT, finish
from alignrl.sweeps.scheduling import run_in_workers, runs_at_once
from alignrl.system.errors import UserError
from alignrl.system.modes import default_modes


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
    `jobs` is how many train at once. With a Python object as an option, they train one by one in this process.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("A sweep starts its own processes. Start it without torchrun.")
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise UserError(f"jobs is how many runs train at once, so it cannot be {jobs!r}.")
    if not isinstance(grid, Mapping):
        raise UserError('The grid is a dict from options to their values, as in {"seed": [0, 1, 2]}.')
    # Found first, since the user's code may change the working folder.
    stem = Path("runs", f"{Path(source).stem}-sweep" if isinstance(source, str | Path) else "sweep").absolute()
    folder = None if out is None else Path(out).expanduser().absolute()
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    planned = jobs_of(source, grid, overrides, plugins)
    _try_small_setups(planned)
    all_jobs, at_once = [job for job, _ in planned], jobs or runs_at_once([config for _, config in planned])
    del planned  # with whatever the trials loaded
    if not _is_plain([plugins, *([job.source, job.overrides] for job in all_jobs)]):
        at_once = 1
    folder = folder or fresh_path(stem)
    with claimed(folder, all_jobs):
        pending = [job for job in all_jobs if not (has_started(folder / job.name) and Run(folder / job.name).finished)]
        progress = Progress(folder, len(all_jobs), len(all_jobs) - len(pending), quiet=quiet)
        _run(pending, min(at_once, len(pending)), folder, plugins, progress)
        report = _compare(folder, plugins, progress)
    runs = [Run(folder / job.name, plugins=plugins) for job in all_jobs if job.name not in progress.failed]
    return Sweep(folder, runs, progress.failed, report)


def _run(jobs: Sequence[Job], at_once: int, folder: Path, plugins: Sequence[Any], progress: Progress) -> None:
    kept = f", of which {progress.done} finished earlier" * bool(progress.done)
    progress.say(f"{progress.total} run{'s' * (progress.total > 1)} in {folder}{kept}.")
    if jobs:
        progress.say(f"Training {at_once} at a time. Each run prints into {OUTPUT} in its own folder.")
    try:
        if at_once > 1:
            run_in_workers(jobs, at_once, folder, plugins, progress)
            return
        for job in jobs:
            progress.started(job)
            progress.ended(job, finish(job, folder / job.name, plugins))
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"Stopped with {progress.done - len(progress.failed)} of {progress.total} runs finished. "
            f"To go on, give the same command again, with --out {folder}"
        ) from None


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


def _is_plain(value: Any) -> bool:
    """Whether another process can be given it."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | Path | date)


def _compare(folder: Path, plugins: Sequence[Any], progress: Progress) -> Path | None:
    """Report on all the runs in the folder, those of earlier commands too."""
    problems = [f"{name} failed. {why}" for name, why in progress.failed.items()]
    if runs := [*map(Run, runs_at(folder))]:
        registry = registry_for(runs, plugins)
        registry.problems += problems
        save_report(runs, registry, folder / REPORT)
        outcomes = Outcomes.of(grouped([Record(run, registry) for run in runs]), TERMINAL_COLUMNS)
        progress.say("\n".join(["", *outcomes.lines(), f"The report is {folder / REPORT}"]))
    if problems:
        progress.say("\n".join(["", *problems, "The same command tries the failed runs again."]))
    return folder / REPORT if runs else None
