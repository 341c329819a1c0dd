"""Taking one run of a sweep to its end, wherever it stands."""

import io
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alignrl.config.raw import PYTHON_OBJECT, RawConfig
from alignrl.config.resolve import Config, configure
from alignrl.run.folder import LOCK
from alignrl.run.sweep_folder import has_started
from alignrl.sweeps.grid import Job
from alignrl.system.errors import RunError, UserError, describe
from alignrl.system.redaction import SECRET, hide_secrets
from alignrl.training.api import resume, train

OUTPUT = "output.log"
SAVING_SECONDS = 120
"""How long to wait for a run that is still saving itself, because its sweep was killed."""


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(hide_secrets(text))
        return len(text)


def finish(job: Job, folder: Path, plugins: Sequence[Any]) -> str | None:
    """Train or resume, with what the run prints in its `output.log`. Returns why it failed, if it did."""
    try:
        folder.mkdir(exist_ok=True)
        log = _Log((folder / OUTPUT).open("ab"), "utf-8", "backslashreplace", line_buffering=True)
    except OSError as error:
        return f"Cannot write to {folder}: {error.strerror}."
    # Not closed here, since a library may have kept it for its own logging.
    with redirect_stdout(log), redirect_stderr(log):
        try:
            _train_or_resume(job, folder, plugins)
        except (Exception, SystemExit) as error:
            is_explained = isinstance(error, UserError | RunError)
            log.write(f"Error: {error}\n" if is_explained else traceback.format_exc())
            return hide_secrets(str(error)) if is_explained else describe(error)
        finally:
            with suppress(OSError):
                log.flush()
    return None


def _train_or_resume(job: Job, folder: Path, plugins: Sequence[Any]) -> None:
    with suppress(Timeout), FileLock(folder / LOCK, timeout=SAVING_SECONDS):
        pass
    if has_started(folder):
        resume(folder, plugins=plugins, **_unsaved(configure(job.source, plugins=plugins, **job.overrides)))
    else:
        train(job.source, out=folder, plugins=plugins, **job.overrides)


def _unsaved(config: Config) -> RawConfig:
    """The secrets and Python objects, which a resume must be given again."""
    written, overrides = config.tables(), RawConfig()
    for key, component in config.components().items():
        kind, _, index = key.partition(".")
        table = written[kind][int(index)] if isinstance(written[kind], list) else written[kind]
        values = {"name": type(component), **component.options()}
        lost = {
            name: values[name] for name in table if any(mark in repr(table[name]) for mark in (PYTHON_OBJECT, SECRET))
        }
        if lost:
            overrides.setdefault(kind, {}).update({index: lost} if index else lost)
    return overrides
