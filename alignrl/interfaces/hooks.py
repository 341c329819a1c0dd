"""The pluggy hooks. A plugin implements one by defining a function of the same name."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from alignrl.evaluation.check import Check, Subject
    from alignrl.evaluation.sanity import SanityCheck
    from alignrl.interfaces.advantage import Advantage
    from alignrl.interfaces.algorithm import Algorithm
    from alignrl.interfaces.component import Component
    from alignrl.interfaces.objective import Objective
    from alignrl.interfaces.reward import Reward
    from alignrl.interfaces.task import Task
    from alignrl.interfaces.value import Value
    from alignrl.report import ReportSection
    from alignrl.run.run import Run

hookspec = pluggy.HookspecMarker("alignrl")
"""Marks a function that declares a hook."""
hookimpl = pluggy.HookimplMarker("alignrl")
"""Marks a function that implements the hook of its name."""


@hookspec
def alignrl_hookspecs() -> Iterable[object]:
    """Return modules or classes whose functions, marked `@alignrl.hookspec`, declare hooks for others to implement."""
    raise NotImplementedError


@hookspec
def alignrl_kinds() -> Iterable[type[Component]]:
    """Return the base class of each new kind of component. The kind gets a config table and a hook of its own."""
    raise NotImplementedError


@hookspec
def alignrl_values() -> Iterable[type[Value]]:
    """Return the plugin's values."""
    raise NotImplementedError


@hookspec
def alignrl_advantages() -> Iterable[type[Advantage]]:
    """Return the plugin's advantages."""
    raise NotImplementedError


@hookspec
def alignrl_objectives() -> Iterable[type[Objective]]:
    """Return the plugin's objectives."""
    raise NotImplementedError


@hookspec
def alignrl_tasks() -> Iterable[type[Task]]:
    """Return the plugin's tasks."""
    raise NotImplementedError


@hookspec
def alignrl_rewards() -> Iterable[type[Reward]]:
    """Return the plugin's rewards."""
    raise NotImplementedError


@hookspec
def alignrl_algorithms() -> Iterable[type[Algorithm]]:
    """Return the plugin's algorithms."""
    raise NotImplementedError


@hookspec
def alignrl_recipes() -> Iterable[Path]:
    """Return the plugin's TOML files. Each is a recipe named after the file and described by its first comment."""
    raise NotImplementedError


@hookspec
def alignrl_commands() -> Iterable[Callable[..., None]]:
    """Return functions to add to the command line. Typer reads each one's name, signature and docstring."""
    raise NotImplementedError


@hookspec
def alignrl_option_hints(name: str, named: Mapping[str, type[Component]]) -> Iterable[str]:
    """Return a sentence that says what to use in place of an unknown option, such as another library's, or nothing.

    `named` holds the classes that the config names, by kind.
    """
    raise NotImplementedError


@hookspec
def alignrl_checks(subject: Subject) -> Iterable[Check]:
    """Return what `alignrl check` is to ask of this component, or nothing if it is not of the plugin's concern."""
    raise NotImplementedError


@hookspec
def alignrl_sanity_checks() -> Iterable[SanityCheck]:
    """Return functions for `alignrl sanity`. Each takes nothing and yields `alignrl.Comparison` rows."""
    raise NotImplementedError


@hookspec
def alignrl_report_sections(run: Run) -> Iterable[ReportSection]:
    """Return sections for a run's `report.html`. The run may be unfinished, or of a task that is not the plugin's."""
    raise NotImplementedError


@hookspec
def alignrl_run_started(run: Run) -> None:
    """A run is about to train, for the first time or after a resume. Events reach only the main process."""


@hookspec
def alignrl_iteration_finished(run: Run, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    """An iteration's lines have been written to `metrics.jsonl` and `samples.jsonl`."""


@hookspec
def alignrl_validation_finished(run: Run, metrics: dict[str, Any]) -> None:
    """A validation's line has been written to `validation.jsonl`."""


@hookspec
def alignrl_run_finished(run: Run) -> None:
    """A run has written its model and summary."""


@hookspec
def alignrl_run_closed(run: Run) -> None:
    """A run that started is over, whether it finished, failed or was stopped. Close what was opened for it."""
