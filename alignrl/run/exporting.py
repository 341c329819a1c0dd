"""Turning a checkpoint into a model folder."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from alignrl.config.resolve import configure
from alignrl.run.checkpoints import Checkpoints, read_checkpoint, stored_checksum
from alignrl.run.provenance import PROVENANCE, Inputs
from alignrl.run.run import EXPORT_PREFIX, Run
from alignrl.run.setup import Setup
from alignrl.run.storage import restore
from alignrl.system.errors import RunError, UserError
from alignrl.system.files import read_json, replacing_folder, write_json
from alignrl.system.modes import default_modes


@default_modes()
def export(
    path: str | Path, /, *, out: str | Path | None = None, plugins: Sequence[Any] = (), **overrides: Any
) -> Path:
    """Write a checkpoint's policy as a folder like `model/`, and return that folder.

    A run's folder stands for its newest checkpoint. Without `out`, the folder is the run's `model-NNNNNN`.
    Pass again any object that `config.toml` could not hold.
    """
    run = Run(path)
    if run.picked and not run.checkpoint:
        raise UserError(f"{path} is an exported model already. Give a run's folder, or one of its checkpoints.")
    checkpoint = run.checkpoint or next(iter(Checkpoints(run.path / "checkpoints").sizes()), None)
    if checkpoint is None:
        raise UserError(f"The run in {run.path} has no checkpoint to export.")
    if out is None:
        return exported(run, checkpoint, plugins, overrides, again=True)
    folder = Path(out).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Choose another folder.")
    with _explained(checkpoint, folder), _placed_at(folder) as partial:
        _write(run, checkpoint, partial, plugins, overrides)
    return folder


def exported(
    run: Run, checkpoint: Path, plugins: Sequence[Any], overrides: dict[str, Any], *, again: bool = False
) -> Path:
    """The checkpoint's `model-NNNNNN`, which is written now unless it is there. Several processes may ask at once."""
    folder = run.path / f"{EXPORT_PREFIX}{checkpoint.name}"

    def is_needed() -> bool:
        return again or read_json(folder / PROVENANCE).get("checkpoint", "") != stored_checksum(checkpoint)

    if is_needed():
        with _explained(checkpoint, folder), FileLock(run.path / "checkpoints" / ".export.lock"):
            if is_needed():
                with _placed_at(folder) as partial:
                    _write(run, checkpoint, partial, plugins, overrides)
    return folder


@contextmanager
def _explained(checkpoint: Path, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RunError) as error:
        raise UserError(f"Cannot export {checkpoint} to {folder}: {error}") from error


@contextmanager
def _placed_at(folder: Path) -> Iterator[Path]:
    """`replacing_folder` in a workplace of its own, since the run may be writing its own model meanwhile."""
    finished = folder.with_name(f".{folder.name}.exporting") / "model"
    try:
        with replacing_folder(finished) as partial:
            yield partial
        shutil.rmtree(folder, ignore_errors=True)
        finished.rename(folder)
    finally:
        shutil.rmtree(finished.parent, ignore_errors=True)


def _write(run: Run, checkpoint: Path, folder: Path, plugins: Sequence[Any], overrides: dict[str, Any]) -> None:
    saved, checksum = read_checkpoint(checkpoint), stored_checksum(checkpoint)
    config = configure(run.path / "config.toml", plugins=plugins, **{"device": "cpu"} | overrides)
    with Setup(config, alone=True).started() as setup:
        inputs = Inputs(setup)
        inputs.check_resume(run.path)
        restore(setup, saved)
        setup.algorithm.export(folder)
    provenance = {"iterations": saved.state["iteration"], "inputs": inputs.digests, "checkpoint": checksum}
    write_json(folder / PROVENANCE, provenance)
