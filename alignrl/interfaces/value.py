"""The interface of a value function."""

from abc import abstractmethod
from collections.abc import Set
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from alignrl.interfaces.batch import Batch
from alignrl.interfaces.component import Component
from alignrl.interfaces.needs import Need
from alignrl.interfaces.state import State, load_module_state, module_state

if TYPE_CHECKING:
    from alignrl.run.setup import Setup


class Value(Component):
    """How good is this state, or this action? Predicts, and is fitted to targets."""

    kind = "value"
    provides = {Need.CRITIC}
    adjustable = {"learning_rate"}
    reads: ClassVar[str] = Need.VECTORS
    """The kind of feature that the task must supply."""

    clip: PositiveFloat | None = None
    """Give no gradient to a prediction that has moved this far from its value before the update."""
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
