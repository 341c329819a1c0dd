"""A sweep's folder, as its user reads it: a folder for each run, and `sweep.json`, which lists them."""

from pathlib import Path

from alignrl.system.files import read_json

MANIFEST = "sweep.json"


def runs_at(path: Path) -> list[Path]:
    """A sweep's started runs in its order, or else the path itself. A sweep's own files match `DIR/*`, and are none."""
    if (path / MANIFEST).is_file():
        folders = [path / name for name in read_json(path / MANIFEST).get("runs", {})]
        return [folder for folder in folders if (folder / "config.toml").is_file()]
    return (
        [] if (path.parent / MANIFEST).is_file() and not (path / "config.toml").is_file() and path.exists() else [path]
    )
