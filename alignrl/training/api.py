"""Starting, resuming and loading runs from Python."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from alignrl.config.raw import PYTHON_OBJECT, RawConfig, shown
from alignrl.config.resolve import Config, configure
from alignrl.report.vocabulary import Vocabulary
from alignrl.run.folder import claimed, fresh_path
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.system.errors import UserError
from alignrl.system.modes import default_modes
from alignrl.system.stopping import StopRequests
from alignrl.training.display import Display
from alignrl.training.trainer import Trainer

CHANGEABLE_ON_RESUME = ("iterations", "device", "checkpoint_every", "keep_checkpoints", "shard", "plugins")


@default_modes()
def train(
    source: str | Path | Mapping[str, Any] | None = None,
    /,
    *,
    out: str | Path | None = None,
    plugins: Sequence[Any] = (),
    quiet: bool = False,
    **overrides: Any,
) -> Run:
    """Train from a recipe's name, a TOML file or a mapping, and return the finished run.

    Each override is a setting (`seed=1`) or a table. A table is a name, a dict of options or a component,
    and a reward may also be a function or a list. Without `out`, the run gets a new folder under `runs/`.
    """
    # Found first, since the user's code may change the working folder.
    runs, folder = Path("runs").absolute(), None if out is None else Path(out).expanduser().absolute()
    config = configure(source, plugins=plugins, **overrides)
    name = Path(source).stem if isinstance(source, str | Path) else config.algorithm.name
    folder = _train(config, runs / name, folder, quiet=quiet, resume=False)
    return Run(folder, plugins=plugins, **overrides)


@default_modes()
def resume(path: str | Path, /, *, plugins: Sequence[Any] = (), quiet: bool = False, **overrides: Any) -> Run:
    """Continue a run from its newest checkpoint. `iterations` is the new total.

    Pass again any object that `config.toml` could not hold, as it was passed to `train`.
    """
    run = Run(path, plugins=plugins, **overrides)
    config = configure(run.path / "config.toml", plugins=plugins, **overrides)
    adjustable = [f"{key}.{name}" for key, part in config.components().items() for name in sorted(part.adjustable)]
    if len(config.rewards) == 1:
        adjustable = [key.replace("reward.0.", "reward.") for key in adjustable]
    _refuse_changes(shown(run.config), shown(config.tables()), [*CHANGEABLE_ON_RESUME, *adjustable])
    _train(config, run.path, run.path, quiet=quiet, resume=True)
    return run


def load(path: str | Path, /, *, plugins: Sequence[Any] = (), **objects: Any) -> Run:
    """Open a run's folder. `load(path).policy` is the trained policy."""
    return Run(path, plugins=plugins, **objects)


def _train(config: Config, stem: Path, folder: Path | None, *, quiet: bool, resume: bool) -> Path:
    display = Display(Vocabulary.of(config.components().values()), quiet=quiet)
    setup = Setup(config, display.say)
    processes = setup.processes
    display.console.quiet |= not processes.is_main
    with ExitStack() as stack:
        with processes.together():
            if processes.is_main:
                folder = folder or fresh_path(stem)
                stack.enter_context(claimed(folder, new=not resume))
        folder = processes.gather(folder)[0]
        assert folder is not None
        display.show_opening(config)
        stop = stack.enter_context(StopRequests(display.say))
        stack.enter_context(setup.started())
        Trainer(setup, folder, display, stop).train(resume=resume)
    return folder


def _refuse_changes(saved: Any, now: Any, changeable: list[str], key: str = "") -> None:
    if key in changeable or saved == PYTHON_OBJECT:
        return
    if isinstance(saved, list) and isinstance(now, list | tuple) and len(saved) == len(now):
        saved, now = dict(enumerate(saved)), dict(enumerate(now))
    if isinstance(saved, dict) and isinstance(now, dict):
        tables: RawConfig = now
        for name, value in saved.items():
            _refuse_changes(value, tables.get(name), changeable, f"{key}.{name}".lstrip("."))
    elif saved != now and repr(saved) != repr(now):  # NaN is unequal to itself
        raise UserError(
            f"A resume cannot change {key} (from {saved!r:.60} to {now!r:.60}). It can change: {', '.join(changeable)}."
        )
