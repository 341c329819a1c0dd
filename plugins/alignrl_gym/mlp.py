"""The multilayer perceptron that policies and values share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from alignrl import Setup, Value

Activation = Literal["tanh", "relu"]
ACTIVATIONS = {"tanh": torch.tanh_, "relu": torch.relu_}


class MLP(nn.Module):
    """Linear layers of these sizes, with the activation between them."""

    def __init__(self, sizes: Sequence[int], activation: Activation, output_gain: float | None = None) -> None:
        """With `output_gain`, weights start orthogonal and biases at zero. Without, they start as in `nn.Linear`."""
        super().__init__()
        self.sizes, self.activation = list(sizes), activation
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            layer = nn.Linear(inputs, outputs)
            if output_gain is not None:
                nn.init.orthogonal_(layer.weight, output_gain if index == len(sizes) - 2 else 2**0.5)
                nn.init.zeros_(layer.bias)
            for name, parameter in layer.named_parameters():
                self.register_parameter(f"{name}{index}", parameter)

    def forward(self, inputs: Tensor) -> Tensor:
        parameters: list[Any] = list(self._parameters.values())
        *hidden, last = zip(parameters[::2], parameters[1::2], strict=True)
        rows = inputs.reshape(-1, self.sizes[0])
        for weight, bias in hidden:
            rows = ACTIVATIONS[self.activation](nn.functional.linear(rows, weight, bias))
        return nn.functional.linear(rows, *last).view(*inputs.shape[:-1], self.sizes[-1])


class MLPValue(Value):
    """A multilayer perceptron on the observation."""

    name = "mlp"

    hidden: list[PositiveInt] = [64, 64]
    """The widths of the hidden layers."""
    activation: Activation = "tanh"
    """What follows each hidden layer."""
    init: Literal["orthogonal", "uniform"] = "orthogonal"
    """How the weights start. `uniform` is torch's default for a linear layer."""

    def network(self, run: Setup, outputs: int) -> nn.Module:
        sizes = [run.task.feature_size(self.reads), *self.hidden, outputs]
        return MLP(sizes, self.activation, 1.0 if self.init == "orthogonal" else None)

    def output_layer(self) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.module, MLP):
            return super().output_layer()
        *_, weight, bias = self.module.parameters()
        return weight, bias
