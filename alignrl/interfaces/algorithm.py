"""The interface of a learning loop."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from alignrl.interfaces.component import Component, Metrics
from alignrl.interfaces.preview import Preview
from alignrl.interfaces.rollout import Rollout
from alignrl.interfaces.task import Task

if TYPE_CHECKING:
    from alignrl.run.setup import Setup


@dataclass
class Iteration:
    """What one iteration reports."""

    metrics: Metrics
    """The line for `metrics.jsonl`. The run adds `iteration` and `seconds`."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    done: bool = False
    """Converged: the run ends here."""
    rollout: Rollout | None = None
    """What it collected, for a preview to look at."""


class Algorithm(Component):
    """The learning loop. The run sets up the other components first, and saves their state itself.

    It gets the kinds that it `uses`, such as `advantage` and `objective`, and a value if any component needs a critic.

    The global random generators of torch, numpy and Python are seeded afresh for each iteration, so a loop
    that draws from them, or from `run.rng`, has no random state to save.
    """

    kind = "algorithm"
    parallel: ClassVar[bool] = False
    """True if it shares its work among several processes."""
    evaluates_start: ClassVar[bool] = False
    """True to evaluate before training too; the metrics go under `before` in the summary."""
    repeats_option: ClassVar[str | None] = None
    """The option that counts its independent learners, if a metric `NAME` is their mean and has a `NAME_stderr`."""

    def setup(self, run: Setup) -> None:
        self.run = run

    @abstractmethod
    def iterate(self, iteration: int) -> Iteration:
        """Run one iteration. They count from 1.

        Ask the rewards before changing any state: if one fails or hangs, the run is saved as it then stands.
        """

    def evaluate(self) -> Metrics:
        """The metrics for `summary.json`. `samples`, if present, is a list of `prompt`, `completion`, `reward`."""
        return self.run.task.evaluate()

    def preview(self, first: Iteration, preview: Preview) -> None:
        """Add to `alignrl preview` what the first iteration says of the run. Every process calls this."""

    def export(self, folder: Path) -> None:
        """Write the result into the run's `model/`."""
        self.run.task.export(folder)

    def export_size(self) -> int:
        """About how many bytes `export` writes."""
        return self.run.task.export_size()

    @classmethod
    def load_policy(cls, folder: Path, task: type[Task]) -> Any:
        """What `export` wrote, ready to use: this is `Run.policy`."""
        return task.load_policy(folder)

    def adopt(self, folder: Path) -> None:
        """Make what `export` wrote the current policy, so that `evaluate` measures it."""
        self.run.task.adopt(folder)
