"""A run's folder, as the one process that trains in it writes it."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alignrl.system.errors import UserError
from alignrl.system.files import flush_to_disk

LOGS = ("metrics.jsonl", "samples.jsonl", "validation.jsonl")
RUN_FILES = ("config.toml", *LOGS, "changes.jsonl", "summary.json", "model", "best", "adapter", "report.html")
LOCK = ".lock"


def fresh_path(stem: Path) -> Path:
    """Make a new folder whose path starts with the stem."""
    dated = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        path = Path(dated if attempt == 1 else f"{dated}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}. Choose a folder with --out.") from None
        break
    return path


def locked(path: Path) -> FileLock:
    """Make the folder, and hold it against other processes until the lock is released."""
    lock = FileLock(path / LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is training in {path}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another folder.") from None
    return lock


@contextmanager
def claimed(path: Path, *, new: bool) -> Iterator[None]:
    """Hold the folder for one run. A new run that fails before it starts leaves nothing behind."""
    lock = locked(path)
    try:
        taken = [name for name in RUN_FILES if (path / name).exists()]
        taken += [f"checkpoints/{found.name}" for found in path.glob("checkpoints/[0-9]*")]
        if new and taken:
            advice = f"Continue it with `alignrl resume {path}`, or choose" if "config.toml" in taken else "Choose"
            if {"config.toml", "metrics.jsonl"} <= {*taken} and not (path / "metrics.jsonl").stat().st_size:
                advice = f"It finished no iteration. Start it again with `alignrl resume {path}`, delete it, or choose"
            what = "a run" if "config.toml" in taken else f"{taken[0]}, which a run would overwrite"
            raise UserError(f"{path} already holds {what}. {advice} another folder.")
        yield
    finally:
        lock.release()
        if not (path / "config.toml").exists():
            with suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                path.rmdir()


class Logs:
    """The JSON Lines files. A checkpoint records the sizes of `LOGS`, and a resume cuts them back to those."""

    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        self.folder = folder
        for name in LOGS:
            path = folder / name
            if name == "validation.jsonl" and not sizes.get(name) and not path.exists():
                continue  # only a run that validates has one
            path.touch()
            if path.stat().st_size < sizes.get(name, 0):
                raise UserError(f"{path} is shorter than when the checkpoint was written. Restore it to resume.")
            os.truncate(path, sizes.get(name, 0))

    def append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def sizes(self) -> dict[str, int]:
        paths = [self.folder / name for name in LOGS if (self.folder / name).exists()]
        for path in paths:
            flush_to_disk(path)
        return {path.name: path.stat().st_size for path in paths}
