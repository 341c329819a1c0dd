"""`sweep.json`: which runs a sweep's folder holds, so that the same command can go on with them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from alignrl.run.folder import LOCK, RUN_FILES
from alignrl.run.sweep_folder import MANIFEST
from alignrl.sweeps.grid import Job
from alignrl.system.errors import UserError
from alignrl.system.files import read_json, write_json

Options = Mapping[str, str]


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other sweeps."""
    if not (folder / MANIFEST).exists() and (taken := [name for name in RUN_FILES if (folder / name).exists()]):
        raise UserError(f"{folder} holds {taken[0]}, and is not a sweep's folder. Choose another with --out.")
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is working in {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def name_jobs(folder: Path, jobs: Sequence[Job], swept: Set[str], given: Set[str]) -> dict[str, Options]:
    """Give each job the folder of its earlier run, or a free one. Returns the earlier runs that are not jobs now.

    It is the same sweep if it has all the earlier runs, or if it differs only in the values of the swept options.
    """
    manifest = read_json(folder / MANIFEST)
    # A run that never began, as with a mistyped path, binds the folder to nothing.
    earlier = {name: run for name, run in manifest.get("runs", {}).items() if (folder / name / "config.toml").exists()}
    left, new = dict(earlier), []
    for job in jobs:
        # An option that an earlier run lacks is newer than it.
        if name := next((name for name, options in left.items() if options.items() <= job.options.items()), None):
            job.name = name
            del left[name]
        else:
            new.append(job)
    if left:
        then = set(manifest.get("swept", []))
        if reason := _difference([*earlier.values()], [job.options for job in jobs], then, swept, given):
            raise UserError(f"{folder} holds another sweep: {reason}. Repeat its command, or choose another --out.")
    taken = {name.casefold() for name in earlier}  # some disks ignore case
    for job in new:
        stem, attempt = job.name, 1
        while job.name.casefold() in taken or (folder / job.name / "config.toml").exists():
            attempt += 1
            job.name = f"{stem}-{attempt}"
        taken.add(job.name.casefold())
    return left


def record(folder: Path, jobs: Sequence[Job], left: Mapping[str, Options], swept: Set[str]) -> None:
    keys = {*swept, *(read_json(folder / MANIFEST).get("swept", []) if left else [])}
    write_json(folder / MANIFEST, {"swept": sorted(keys), "runs": {job.name: job.options for job in jobs} | {**left}})


def _difference(
    earlier: Sequence[Options], now: Sequence[Options], then_swept: Set[str], swept: Set[str], given: Set[str]
) -> str | None:
    """Why a command that leaves out some earlier runs is another sweep."""

    def is_swept(key: str) -> bool:
        return any(f"{key}.".startswith(f"{axis}.") for axis in then_swept)

    # An option can follow from a swept one, as an algorithm's defaults do from its name.
    for key in [key for key in earlier[0] if not is_swept(key)]:
        was, values = ({options[key] for options in runs if key in options} for runs in (earlier, now))
        if values and was.isdisjoint(values):
            return f"its runs have {key}={min(was):.60}, and this one has {key}={min(values):.60}"
    if not swept <= then_swept <= given:
        varied = [", ".join(sorted(keys)) or "nothing" for keys in (then_swept, swept)]
        return f"it varies {varied[0]}, and this one varies {varied[1]} without all of its runs"
    return None
