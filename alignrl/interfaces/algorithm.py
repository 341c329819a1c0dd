"""The interface of a learning loop."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from alignrl.interfaces.component import Component, Metrics
from alignrl.interfaces.preview import Preview
from alignrl.interfaces.rollout import Rollout
from alignrl.interfaces.state import State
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
    exports_task_policy: ClassVar[bool] = False
    """True if the task's `adopt` can read its export. Two runs of such algorithms are compared by one of them."""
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

    def validation_metrics(self) -> Metrics:
        """The metrics for `validation.jsonl`. `run.rng` and the global generators give other numbers meanwhile."""
        return self.evaluate()

    def validation_cost(self) -> float | None:
        """The most work in a validation, in iterations, from counts and not the clock. None if that is unknown."""
        return None

    def merit(self, metrics: Metrics) -> float | None:
        """What the best model has the most of, from a validation's metrics. None if models cannot be ranked."""
        return metrics.get("reward")

    def evaluate_on_unseen(self) -> Metrics | None:
        """The metrics on data that validation never uses. None if `evaluate` draws fresh samples anyway."""
        return None

    def policy_state(self) -> State:
        """The state that `evaluate` and `export` depend on. It is saved whenever validation finds a new best model."""
        cls, components = type(self), self.run.config.components()
        is_the_tasks = cls.evaluate is Algorithm.evaluate and cls.export is Algorithm.export
        return {key: components[key].state() for key in (["task"] if is_the_tasks else components)}

    def load_policy_state(self, state: State) -> None:
        """Restore `policy_state()`, for an evaluation or an export."""
        for key, own in state.items():
            if component := self.run.config.components().get(key):
                component.load_state(own)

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
