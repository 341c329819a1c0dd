"""A sweep's folder, as its user reads it: a folder for each run, and `sweep.json`, which lists them."""

from pathlib import Path

from alignrl.system.files import read_json

MANIFEST = "sweep.json"


def has_started(run: Path) -> bool:
    return (run / "config.toml").is_file()


def runs_at(path: Path) -> list[Path]:
    """A sweep's started runs in its order, or else the path itself."""
    if (path / MANIFEST).is_file():
        return [*filter(has_started, (path / name for name in read_json(path / MANIFEST).get("runs", {})))]
    is_sweeps_own_file = (path.parent / MANIFEST).is_file() and path.exists() and not has_started(path)  # from `DIR/*`
    return [] if is_sweeps_own_file else [path]
