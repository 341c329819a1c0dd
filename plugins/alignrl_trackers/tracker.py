"""The kind `tracker`: what is sent, and when."""

import json
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from alignrl import Component, Metrics, Run, Setup, UserError, describe
from alignrl_trackers.records import EVALUATION, TRAINING, VALIDATION, Record, record
from alignrl_trackers.sender import Sender

Outcome = Literal["finished", "stopped", "failed"]


class Tracker(Component):
    """Sends a run's config, metrics, validations and summary to an experiment tracker, each iteration once."""

    kind = "tracker"
    standalone = True
    passive = True
    client: ClassVar[str | None] = None
    """The module that it needs, which alignrl's extra of the same name installs."""

    run_name: str | None = None
    """The run's name in the tracker. When unset, the name of its folder."""

    @abstractmethod
    def open(self, folder: Path, config: dict[str, Any]) -> Mapping[str, float]:
        """Start the tracked run, or go on with it. Return the last iteration that it holds, by `Record.counter`."""

    @abstractmethod
    def send(self, records: Sequence[Record]) -> None:
        """Called from a thread. If it raises, the same records come again later."""

    @abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """End the tracked run. A resume may open it again."""

    def remember(self, **facts: Any) -> None:
        """Keep facts, such as the tracked run's id, for a resume to find in `self.remembered`."""
        # Not in the checkpoint, which may be older than what the tracker holds.
        self.remembered: dict[str, Any] = self.remembered | facts
        partial = self._memory.with_suffix(".partial")
        partial.write_text(json.dumps(self.remembered), encoding="utf-8")
        partial.replace(self._memory)

    def verify(self, chosen: Mapping[str, Component]) -> None:
        if self.client and not find_spec(self.client):
            raise UserError(
                f"The tracker '{self.name}' needs an extra that is not installed. Run pip install \".[{self.client}]\" "
                "in alignrl's clone, or go without a tracker: tracker=[]"
            )
        if sum(type(other) is type(self) for other in chosen.values()) > 1:
            raise UserError(f"The config has the tracker '{self.name}' twice. Keep one.")

    def setup(self, run: Setup) -> None:
        self._setup = run
        self._sender: Sender | None = None
        self._is_finished = False

    def alignrl_run_started(self, run: Run) -> None:
        self.verify(self._setup.config.components())  # `configure` does not, for a stored run
        self._memory = run.path / f"{self.name}.json"
        config = self._setup.config.shown_tables() | {"iterations": self._setup.settings.iterations}
        try:
            self.remembered = json.loads(self._memory.read_bytes()) if self._memory.exists() else {}
            self._held = self.open(run.path, config)
        except Exception as error:
            raise UserError(
                f"The tracker '{self.name}' could not start. {describe(error)}\nOnce that is fixed, go on with: "
                f"alignrl resume {run.path}\nTo go on without a tracker, add: tracker=[]"
            ) from error
        self._sender = Sender(self.send, self._warn)
        # What the tracker missed, because it was down, the run was killed, or it was added at this resume.
        earlier = [(TRAINING, line) for line in run.metrics] + [(VALIDATION, line) for line in run.validation]
        for prefix, line in sorted(earlier, key=lambda pair: pair[1]["iteration"]):
            self._add(prefix, line)

    def alignrl_iteration_finished(self, metrics: Metrics) -> None:
        self._add(TRAINING, metrics)

    def alignrl_validation_finished(self, metrics: Metrics) -> None:
        self._add(VALIDATION, metrics)

    def alignrl_run_finished(self, run: Run) -> None:
        summary = run.summary
        self._add(EVALUATION, {"iteration": summary.pop("iterations"), **summary})
        self._is_finished = True

    def alignrl_run_closed(self, run: Run) -> None:
        is_stopped = isinstance(sys.exception(), KeyboardInterrupt)
        outcome: Outcome = "finished" if self._is_finished else "stopped" if is_stopped else "failed"
        if self._sender and not self._sender.close(lambda: self.finish(outcome)):
            self._setup.say(
                f"The tracker '{self.name}' is not up to date. While the run has a checkpoint, this sends "
                f"the rest: alignrl resume {run.path}"
            )

    def _add(self, prefix: str, line: Metrics) -> None:
        new = record(prefix, line)
        # Trackers cannot forget a step, so one that a resume repeats keeps its first values.
        if self._sender and new.iteration > self._held.get(new.counter, -1):
            self._sender.add(new)

    def _warn(self, error: Exception) -> None:
        self._setup.say(f"The tracker '{self.name}' failed, and the run goes on. {describe(error)}")
