"""What a sweep says as its runs start and end."""

from pathlib import Path

from alignrl.run.sweep_folder import has_started
from alignrl.sweeps.grid import Job
from alignrl.system.terminal import console, printable


class Progress:
    def __init__(self, folder: Path, total: int, done: int, *, quiet: bool) -> None:
        self.folder, self.total, self.done, self.console = folder, total, done, console(quiet=quiet)
        self.failed: dict[str, str] = {}

    def say(self, text: str) -> None:
        self.console.print(printable(text))

    def started(self, job: Job) -> None:
        self.say(f"{'resuming' if has_started(self.folder / job.name) else 'starting'} {job.name}")

    def ended(self, job: Job, failure: str | None) -> None:
        self.done += 1
        if failure is not None:
            self.failed[job.name] = failure
        self.say(f"{'finished' if failure is None else 'FAILED  '} {job.name} ({self.done}/{self.total})")
