"""The event hooks. They do nothing unless the `tensorboard` extra is installed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import alignrl

if TYPE_CHECKING:
    from alignrl_tensorboard.logger import Logger

_loggers: dict[alignrl.Run, Logger] = {}


@alignrl.hookimpl
def alignrl_run_started(run: alignrl.Run) -> None:
    if find_spec("tensorboard"):
        from alignrl_tensorboard.logger import Logger

        _loggers[run] = Logger(run.path / "tensorboard", done=(run.path / "metrics.jsonl").read_bytes().count(b"\n"))


@alignrl.hookimpl
def alignrl_iteration_finished(run: alignrl.Run, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    if run in _loggers:
        _loggers[run].add_iteration(metrics, samples)


@alignrl.hookimpl
def alignrl_validation_finished(run: alignrl.Run, metrics: dict[str, Any]) -> None:
    if run in _loggers:
        _loggers[run].add_validation(metrics)


@alignrl.hookimpl
def alignrl_run_finished(run: alignrl.Run) -> None:
    if run in _loggers:
        _loggers[run].add_summary(run.summary)


@alignrl.hookimpl
def alignrl_run_closed(run: alignrl.Run) -> None:
    if run in _loggers:
        _loggers.pop(run).close()
