"""`report.html`: one offline page about a run, or about several side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alignrl.config.registry import Registry
from alignrl.report.page import ReportSection, render
from alignrl.run.run import Run
from alignrl.run.sweep_folder import runs_at
from alignrl.system.errors import UserError
from alignrl.system.files import write_text
from alignrl.system.modes import default_modes

__all__ = ["REPORT", "ReportSection", "save_report", "write_report"]

REPORT = "report.html"


@default_modes()
def write_report(*folders: str | Path, out: str | Path | None = None, plugins: Sequence[Any] = ()) -> Path:
    """Write the report of one run, or overlay several, and return its path.

    Without `out`, the report of one run or one sweep goes into its folder, and that of several into the current one.
    """
    if not folders:
        raise UserError("A report needs at least one run's folder.")
    given = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    runs = [Run(folder) for folder in dict.fromkeys(run for folder in given for run in runs_at(folder))]
    if not runs:
        raise UserError(f"The sweep has no run to report on at {given[0]}.")
    path = Path(out).expanduser() if out else given[0] / REPORT if len(given) == 1 else Path(REPORT)
    if path.is_dir():
        path /= REPORT
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise UserError(f"A report is an HTML page, not a {path.suffix} file. Try --out {path.with_suffix('.html')}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_report(runs, registry_for(runs, plugins), path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. Choose another file with --out.") from None
    return path


def registry_for(runs: Sequence[Run], plugins: Sequence[Any]) -> Registry:
    """With the plugin files that the runs recorded, where those are still there."""
    return Registry(
        [*(file for run in runs for file in run.config.get("plugins", []) if Path(file).is_file()), *plugins]
    )


def save_report(runs: Sequence[Run], registry: Registry, path: Path) -> None:
    write_text(path, render(runs, registry))
