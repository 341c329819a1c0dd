"""The six kinds of component that plugins provide."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from alignrl.batch import Batch, Current, Scores
from alignrl.errors import UserError
from alignrl.needs import Need
from alignrl.options import Options
from alignrl.state import State, load_module_state, module_state, size_in_bytes

if TYPE_CHECKING:
    from alignrl.run import Run
    from alignrl.setup import Setup

Metrics = dict[str, Any]
Diagnostics = Mapping[str, Tensor | float]
"""Named figures for `metrics.jsonl`. A `[N, T]` tensor is averaged over the real steps."""


class Component(Options):
    """A named part of a run. Its typed fields are its options, and the first line of its docstring describes it."""

    kind: ClassVar[str]
    name: ClassVar[str]
    needs: ClassVar[Set[str]] = frozenset()
    """What it needs from the run's other components; see `Need`."""
    provides: ClassVar[Set[str]] = frozenset()
    adjustable: ClassVar[Set[str]] = frozenset()
    """The options that a resume may change, because what has been learned so far does not depend on them."""
    unbiased: ClassVar[bool] = False
    """A claim that `alignrl check` tests: given a perfect critic, its expected gradient is the true policy gradient.
    For a value: fitted to returns, it reaches the true values."""

    def needed(self) -> Set[str]:
        """`needs`. Override this where they depend on the options."""
        return self.needs

    def provided(self) -> Set[str]:
        """`provides`. Override this where they depend on the options."""
        return self.provides

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        """Config for whatever the user left unset, such as `{"algorithm": {"whiten": False}}`.

        The task is asked first, then the algorithm, advantage and objective, and a later answer wins.
        `chosen` holds the task, the algorithm and the components asked so far, by kind.
        """
        return {}

    def verify(self, chosen: Mapping[str, Component]) -> None:
        """Raise `UserError` if the final options cannot work together. Nothing has been loaded yet."""

    def setup(self, run: Setup) -> None:
        """Load and build what the run needs."""

    def state(self) -> State:
        """All that changes during training, for a checkpoint."""
        return {}

    def load_state(self, state: State) -> None:
        """Restore `state()`, after `setup`. Its tensors are views of the checkpoint's file, so copy what you keep."""

    def fingerprints(self) -> dict[str, str]:
        """Digests of the inputs that must not change under a resumed run, by a name that the user will know."""
        return {}

    def close(self) -> None:
        """Release what `setup` opened. Called even if `setup` failed or never ran."""


class Value(Component):
    """How good is this state, or this action? Predicts, and is fitted to targets."""

    kind = "value"
    provides = {Need.CRITIC}
    reads: ClassVar[str] = Need.VECTORS
    """The kind of feature that the task must supply."""

    clip: PositiveFloat | None = None
    """Stop pulling a prediction that has moved this far from its value before the update."""
    learning_rate: PositiveFloat | None = None
    """The value's own learning rate, for the weights that gradient descent trains. When unset, the algorithm's."""

    @abstractmethod
    def network(self, run: Setup, outputs: int) -> nn.Module:
        """A module from features to `[..., outputs]`. `run.task.feature_size(self.reads)` is the input size."""

    def needed(self) -> Set[str]:
        return {*self.needs, self.reads}

    def build(self, run: Setup, outputs: int = 1) -> None:
        """The algorithm calls this with one output for V, or one per action for Q."""
        self.module = self.network(run, outputs).to(run.device)

    def predict(self, features: Any) -> Tensor:
        """V as `[N, T]`, or Q as `[N, T, actions]`."""
        prediction: Tensor = self.module(features)
        return prediction.squeeze(-1)

    def output_layer(self) -> tuple[Tensor, Tensor] | None:
        """The weight and the bias of the linear layer that ends the network, which normalizing its targets moves."""
        last = self.module[-1] if isinstance(self.module, nn.Sequential) else self.module
        return (last.weight, last.bias) if isinstance(last, nn.Linear) and last.bias is not None else None

    def loss(self, predicted: Tensor, batch: Batch) -> Tensor:
        """`[N, T]`: half the squared error to `batch.targets`; with `clip`, the larger of that and its clipped twin."""
        error = (predicted - batch.targets).square()
        if self.clip is not None:
            clipped = predicted.clamp(batch.values - self.clip, batch.values + self.clip)
            error = torch.maximum(error, (clipped - batch.targets).square())
        return 0.5 * error

    def state(self) -> State:
        return module_state(self.module)

    def load_state(self, state: State) -> None:
        load_module_state(self.module, state)


class Advantage(Component):
    """How much better than expected was each step? It sees whole groups; the loop masks and whitens the result."""

    kind = "advantage"

    @abstractmethod
    def estimate(self, batch: Batch) -> Tensor | tuple[Tensor, Diagnostics]:
        """`[N, T]` advantages of `batch.rewards`."""

    def targets(self, batch: Batch, advantages: Tensor) -> Tensor:
        """`[N, T]`: what the critic, if there is one, is fitted to."""
        return advantages + batch.values


class Step(Protocol):
    """One minibatch's update, as offered to an objective. Every figure covers all micro-batches and processes."""

    parameters: list[nn.Parameter]
    """The policy's trained parameters. Flat vectors follow this order."""

    def descend(self) -> None:
        """Take the ordinary optimizer step, on the policy and the value."""

    def fit_value(self, epochs: int = 1, minibatches: int = 1) -> None:
        """Take optimizer steps on the value alone, in this many passes. Does nothing without a critic."""

    def loss(self) -> float:
        """The policy's loss at the current parameters."""

    def gradient(self) -> Tensor:
        """The flat gradient of `loss`."""

    def kl(self) -> float:
        """Mean KL(π before this step ‖ π now). Needs `Need.TRUST_REGION`."""

    def fisher_vector_product(self, vector: Tensor) -> Tensor:
        """The Hessian of `kl` times a flat vector, before the parameters move. Needs `Need.TRUST_REGION`."""


class Objective(Component):
    """How should the policy move? A loss for each step; the loop masks and averages it."""

    kind = "objective"
    stepwise: ClassVar[bool] = False
    """True if a step's loss reads no other step. Minibatches may then mix the steps of different rows."""

    @abstractmethod
    def loss(self, batch: Batch, policy: Current) -> Tensor | tuple[Tensor, Diagnostics]:
        """`[N, T]` losses to minimise. The batch holds whole rows, but maybe only part of a group."""

    def step(self, step: Step) -> Diagnostics:
        """Move the parameters. Override this to own the step, as a line search does."""
        step.descend()
        return {}


class Reward(Component):
    """How good is this text? A run's rewards are summed by weight."""

    kind = "reward"
    needs = {Need.TEXT}

    weight: float = 1.0
    """This reward's factor in the sum."""

    @abstractmethod
    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> Sequence[float | None]:
        """One number for each completion, or None where this reward does not apply.

        Plain rows arrive as strings and conversational ones as message lists. `columns` holds the rows'
        other columns and `completion_ids`.
        """

    def check_prompts(self, prompts: Sequence[Any], max_new_tokens: int) -> None:
        """Raise `UserError`, before training, if some prompt could not be scored."""

    @property
    def title(self) -> str:
        """What messages and metrics call this reward."""
        return self.name


@dataclass
class Rollout:
    """What a task collected on this process."""

    batch: Batch
    metrics: Metrics = field(default_factory=dict)
    """Figures over all processes. `reward` and `length` here replace the means over the batch's rows."""
    samples: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Lines for `samples.jsonl`, by row of the batch."""
    warnings: list[str] = field(default_factory=list)
    """What the task has to tell the user of this batch. The loop says each once, after its own warnings."""


class Task(Component):
    """What acts, and where? Owns the policy, collects trajectories and scores them again with gradients.

    `setup` finds what the run asks for in `run.needs`, and builds no more than that.
    """

    kind = "task"
    algorithm: ClassVar[str | None] = None
    """The algorithm of a config that names none."""
    independent_steps: ClassVar[bool] = False
    """True if `observations` is `[N, T, ...]` and a step can be scored without the rest of its row."""
    parallel: ClassVar[bool] = False
    """True if it shares its work among several processes."""
    threads: ClassVar[int | None] = None
    """How many threads torch should use. Small networks are fastest on one."""

    @abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """The policy's trained parameters."""

    @abstractmethod
    def collect(self, iteration: int, batch_size: int, group_size: int) -> Rollout:
        """This process's share of a batch from the current policy. A group stays on one process."""

    @abstractmethod
    def score(self, batch: Batch, needs: Set[str]) -> Scores:
        """The current policy's view of the batch's actions, with gradients unless they are switched off."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """The current policy's figures for `summary.json`, `reward` among them. Training must not feel the call."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the policy into the run's `model/`. Every process calls this, and only the main one writes."""

    @classmethod
    @abstractmethod
    def load_policy(cls, folder: Path) -> Any:
        """The policy that `export` wrote, ready to use."""

    @abstractmethod
    def adopt(self, folder: Path) -> None:
        """Make the policy that `export` wrote the current one, so that `evaluate` measures it."""

    def export_size(self) -> int:
        """About how many bytes `export` writes. The run keeps that much of the disk for it."""
        return size_in_bytes(self.state())

    def evaluating(self, run: Run) -> None:
        """Called before `setup` when a stored run is evaluated, so that the task can learn what it was trained on."""

    def micro_batches(self, batch: Batch) -> list[Tensor] | None:
        """Row indices of parts that each fit in memory, or None to score the batch at once."""
        return None

    def reference_logprobs(self, batch: Batch) -> Tensor:
        """`[N, T]` under the frozen starting policy. For tasks that provide `Need.REFERENCE`."""
        raise NotImplementedError

    def divergence(self, batch: Batch) -> Callable[[], Tensor]:
        """Remember the policy as it is, and return a function that gives KL(that policy ‖ the current one).

        The result is `[N, T]` and twice differentiable. For tasks that provide `Need.TRUST_REGION`.
        """
        raise NotImplementedError

    def features(self, batch: Batch, kind: str) -> Any:
        """A value's input for the batch's states. `Need.HIDDEN` comes from `score` instead."""
        return batch.observations

    def feature_size(self, kind: str) -> int:
        """The width of such a feature; for `Need.STATE_IDS`, the number of states."""
        raise NotImplementedError

    @property
    def horizon(self) -> int | None:
        """The most steps that an episode can have, where the task knows it."""
        return None


@dataclass
class Iteration:
    """What one iteration reports."""

    metrics: Metrics
    """The line for `metrics.jsonl`. The run adds `iteration` and `seconds`."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    done: bool = False
    """Converged: the run ends here."""


class Algorithm(Component):
    """The learning loop. The run sets up the other components first, and saves their state itself.

    The global random generators of torch, numpy and Python are seeded afresh for each iteration, so a loop
    that draws from them, or from `run.rng`, has no random state to save.
    """

    kind = "algorithm"
    uses: ClassVar[Set[str]] = frozenset()
    """Which of `advantage` and `objective` it takes. It gets a value if any component needs a critic."""
    parallel: ClassVar[bool] = False
    """True if it shares its work among several processes."""
    evaluates_start: ClassVar[bool] = False
    """True to evaluate before training too; the figures go under `before` in the summary."""

    def setup(self, run: Setup) -> None:
        self.run = run

    @abstractmethod
    def iterate(self, iteration: int) -> Iteration:
        """Run one iteration. They count from 1.

        Ask the rewards before changing any state: if one fails or hangs, the run is saved as it then stands.
        """

    def evaluate(self) -> Metrics:
        """The figures for `summary.json`. `samples`, if present, is a list of `prompt`, `completion`, `reward`."""
        return self.run.task.evaluate()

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


def refuse_if_abstract(cls: type[Component]) -> None:
    if inspect.isabstract(cls):
        raise UserError(f"{cls.__name__} must define {', '.join(sorted(cls.__abstractmethods__))}.")


KINDS: dict[str, type[Component]] = {
    base.kind: base for base in list[type[Component]]([Task, Reward, Algorithm, Advantage, Objective, Value])
}
