"""`sweep.json`: which runs a sweep's folder holds, so that the same command can go on with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from alignrl.run.folder import RUN_FILES, locked
from alignrl.run.sweep_folder import MANIFEST, has_started
from alignrl.sweeps.grid import Job
from alignrl.system.errors import UserError
from alignrl.system.files import read_json, write_json


@contextmanager
def claimed(folder: Path, jobs: Sequence[Job]) -> Iterator[None]:
    """Hold the folder against other sweeps, and add the jobs to it. A job that ran before gets that run's name."""
    if not (folder / MANIFEST).exists() and (taken := [name for name in RUN_FILES if (folder / name).exists()]):
        raise UserError(f"{folder} holds {taken[0]}, and is not a sweep's folder. Choose another with --out.")
    lock = locked(folder)
    try:
        # A run that never began, as with a mistyped path, binds the folder to nothing.
        listed = read_json(folder / MANIFEST).get("runs", {})
        earlier = {name: options for name, options in listed.items() if has_started(folder / name)}
        for job in jobs:
            # An option that an earlier run lacks is newer than it.
            if name := next((name for name, was in earlier.items() if was.items() <= job.options.items()), None):
                job.name = name
            elif has_started(folder / job.name):
                why = _difference(earlier.get(job.name, {}), job.options)
                raise UserError(
                    f"{folder} holds another sweep: its run {job.name} {why}. "
                    "Repeat that sweep's command, or choose another folder with --out."
                )
        write_json(folder / MANIFEST, {"runs": earlier | {job.name: job.options for job in jobs}})
        yield
    finally:
        lock.release()


def _difference(was: dict[str, str], now: dict[str, str]) -> str:
    keys = sorted((key for key in was if was[key] != now.get(key)), key=lambda key: not key.endswith(".name"))
    if not keys:
        return f"is not in {MANIFEST}"
    return f"has {keys[0]}={was[keys[0]]:.60}, and this one would have {now.get(keys[0], 'none'):.60}"
