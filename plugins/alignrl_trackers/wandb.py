"""The tracker `wandb`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from alignrl_trackers.records import COUNTERS, Record
from alignrl_trackers.sender import TIMEOUT_SECONDS
from alignrl_trackers.tracker import Outcome, Tracker

EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}


class WeightsAndBiases(Tracker):
    """Log to Weights & Biases. It needs the `wandb` extra, and takes its key from `wandb login` or the environment."""

    name = "wandb"
    client = "wandb"

    project: str | None = None
    """The W&B project. When unset, W&B's own settings decide, such as `WANDB_PROJECT`."""
    entity: str | None = None
    """The team or user that owns the project. When unset, W&B's own settings decide."""
    group: str | None = None
    """A name that W&B groups runs by, such as one for all the seeds of a setting."""
    tags: list[str] = []
    """Labels for the run."""
    mode: Literal["online", "offline"] | None = None
    """`online` uploads as the run goes. `offline` only writes files, for `wandb sync`. When unset, `WANDB_MODE`."""

    def open(self, folder: Path, config: dict[str, Any]) -> Mapping[str, float]:
        import wandb

        is_resumed = self.remembered.get("place") == [self.entity, self.project]
        self._run = wandb.init(
            id=self.remembered["id"] if is_resumed else None,
            resume="allow" if is_resumed else None,
            # W&B's own choice of project depends on the working folder, which may differ at a resume.
            project=(self.remembered["project"] if is_resumed else self.project) or None,
            entity=self.entity,
            name=self.run_name or folder.name,
            group=self.group,
            tags=self.tags or None,
            mode=self.mode,
            dir=folder,
            reinit="create_new",  # a run that the user's script has open stays as it is
            # The command line, the screen and the code may hold secrets, which W&B would upload unredacted.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False, finish_timeout=TIMEOUT_SECONDS
            ),
        )
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric="iteration")
        if not is_resumed:
            place = [self.entity, self.project]
            self.remember(id=self._run.id, place=place, project=self._run.project, step=0, held={}, unfinished=None)
        self._step, self._last = self._offline_position(folder) if self._run.offline else self._online_position()
        return dict(self._last)

    def _online_position(self) -> tuple[int, dict[str, float]]:
        """The last step, which counts the records, and the last iteration under each counter."""
        summary = dict(self._run.summary)
        return max(self._run.step - 1, 0), {counter: summary[counter] for counter in COUNTERS if counter in summary}

    def _offline_position(self, folder: Path) -> tuple[int, dict[str, float]]:
        """There is no server to ask. A kill leaves W&B's file without its end, so that stretch is written again."""
        own = Path(self._run.settings.sync_dir)
        for earlier in (folder / "wandb").glob("offline-run-*"):
            if earlier.name == self.remembered["unfinished"] != own.name:
                shutil.rmtree(earlier)
        self.remember(unfinished=own.name)
        return self.remembered["step"], dict(self.remembered["held"])

    def send(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.iteration > self._last.get(record.counter, -1):  # a batch that failed halfway comes again
                self._run.log({"iteration": record.iteration, **record.values}, step=self._step + 1, commit=True)
                self._step += 1
                self._last[record.counter] = record.iteration

    def finish(self, outcome: Outcome) -> None:
        self._run.finish(EXIT_CODES[outcome])
        self.remember(step=self._step, held=self._last, unfinished=None)
