"""The interface of a policy objective."""

from abc import abstractmethod
from typing import ClassVar, Protocol

from torch import Tensor, nn

from alignrl.interfaces.batch import Batch, Current
from alignrl.interfaces.component import Component, Diagnostics


class Step(Protocol):
    """One minibatch's update, as offered to an objective. Every number covers all micro-batches and processes."""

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
