"""Finding a run's files again after the project that holds them was moved or copied.

`config.toml` holds absolute paths, and `origin.txt` says where the run was when they were written. So a run that
moves with its project follows the project, and one that moves alone still finds its files where they were.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from alignrl.interfaces.options import split_location
from alignrl.system.files import write_text

ORIGIN = "origin.txt"


def record_origin(folder: Path) -> None:
    write_text(folder / ORIGIN, f"{folder.resolve()}\n")


def new_locations(folder: Path, texts: Sequence[str]) -> dict[str, str]:
    """For those of a saved config's texts that are paths and have moved with the run, where they now are."""
    folder = folder.resolve()
    located = {text: parts for text in texts if (parts := split_location(text))[0].is_absolute()}
    try:
        origin: Path | None = Path((folder / ORIGIN).read_text(encoding="utf-8").removesuffix("\n"))
    except OSError, ValueError:
        origin = _inferred_origin(folder, [path for path, _ in located.values()])
    if origin is None or origin == folder:
        return {}
    moved = {text: (_followed(path, origin, folder), selector) for text, (path, selector) in located.items()}
    return {text: f"{path}{selector}" for text, (path, selector) in moved.items() if path}


def _followed(path: Path, origin: Path, folder: Path) -> Path | None:
    """What lies to the run's folder as the path lay to its origin."""
    for was, now in zip([origin, *origin.parents[:-1]], [folder, *folder.parents], strict=False):
        if path.is_relative_to(was):
            candidate = now / path.relative_to(was)
            is_above_run = path == was and _exists(path)  # such as /tmp, which is no file of the project
            return candidate if _exists(candidate) and not is_above_run else None
    return None


def _inferred_origin(folder: Path, paths: Sequence[Path]) -> Path | None:
    """Format 1 recorded none. A folder that had the same files was the project if it is gone, or has this very run."""
    for project in [folder, *folder.parents[:-1]]:
        for path in paths:
            for was in reversed(path.parents[:-1]):
                origin = was / folder.relative_to(project)
                has_same_file = origin != folder and _exists(project / path.relative_to(was))
                if has_same_file and (not _exists(was) or _is_same_run(origin, folder)):
                    return origin
    return None


def _is_same_run(one: Path, other: Path) -> bool:
    """The first iteration's time, to the nanosecond, is no other run's."""
    with suppress(OSError), (one / "metrics.jsonl").open("rb") as first, (other / "metrics.jsonl").open("rb") as second:
        return first.readline() == second.readline()
    return False


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path raises on a very long name, or in a folder that is not ours
