"""The multilayer perceptron that policies and values share.

A network this small is bound by the cost of each call and by kernels that are tuned for other sizes, so the whole
network is one node of the autograd graph, and each operation takes the fastest kernel for its size.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from alignrl import Setup, Value, linear

Activation = Literal["tanh", "relu"]

# Up to this many rows, as when acting, numpy's cheaper calls win.
FEW_ROWS = 16
# A product with fewer columns than this is quicker transposed.
FEW_COLUMNS = 16
SLOPE_TIMES = {"tanh": torch.ops.aten.tanh_backward.default, "relu": torch.ops.aten.threshold_backward.default}


def _is_plain(tensor: Tensor) -> bool:
    """Whether a kernel that autograd does not know may take this tensor."""
    return not torch.is_grad_enabled() and tensor.is_cpu and tensor.dtype == torch.float32


def _linear(inputs: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(inputs, np.ndarray):
        return inputs.dot(weight.T) + bias
    return linear(inputs, weight, bias)


def _activate(sums: Any, activation: Activation) -> Any:
    if isinstance(sums, np.ndarray):
        return np.tanh(sums, sums) if activation == "tanh" else np.maximum(sums, 0, out=sums)
    if activation == "relu":
        return sums.relu_()
    if not _is_plain(sums):
        return sums.tanh_()
    _activate(sums.numpy(), activation)  # a tenth of the time that torch takes
    return sums


def _layers(inputs: Any, parameters: Sequence[Any], activation: Activation) -> list[Any]:
    """The input of every layer, and then the output of the last; all tensors or all numpy arrays."""
    results = [inputs]
    for index in range(0, len(parameters) - 2, 2):
        results.append(_activate(_linear(results[-1], parameters[index], parameters[index + 1]), activation))
    return [*results, _linear(results[-1], parameters[-2], parameters[-1])]


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    if inputs.shape[1] < FEW_COLUMNS:
        return inputs.t().mm(gradient).t().contiguous()
    return linear(gradient.t(), inputs.t())


def _backpropagate(
    gradient: Tensor,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    activation: Activation,
    direct: Sequence[Tensor | None] = (),
) -> tuple[Tensor, list[Tensor]]:
    """From the output's gradient to those of the first layer's sums and of the parameters.

    `inputs` has each layer's input, and `direct` any gradient that reaches a hidden layer by another way.
    """
    slope_times, threshold = SLOPE_TIMES[activation], (0,) if activation == "relu" else ()
    gradients: list[Tensor] = []
    for layer in reversed(range(len(weights))):
        gradients[:0] = _weight_gradient(gradient, inputs[layer]), gradient.sum(0)
        if layer:
            passed = linear(gradient, weights[layer].t())
            if direct and (other := direct[layer - 1]) is not None:
                passed = passed + other
            gradient = slope_times(passed, inputs[layer], *threshold)
    return gradient, gradients


class _Perceptron(torch.autograd.Function):
    """It returns the hidden layers too: a second derivative flows back into them."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, inputs: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        results = _layers(inputs, parameters, activation)
        ctx.activation = activation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parameters[::2], *results[:-1])
        return tuple(results[1:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, depth = ctx.saved_tensors, len(incoming)
        weights, results = saved[:depth], saved[depth:]
        last = weights[-1].new_zeros(len(results[0]), len(weights[-1])) if incoming[-1] is None else incoming[-1]
        first, gradients = _backpropagate(last, weights, results, ctx.activation, incoming)
        return None, first @ weights[0] if ctx.needs_input_grad[1] else None, *gradients


class MLP(nn.Module):
    """Linear layers of these sizes, with the activation between them."""

    def __init__(self, sizes: Sequence[int], activation: Activation, output_gain: float | None = None) -> None:
        """With `output_gain`, weights start orthogonal and biases at zero. Without, they start as in `nn.Linear`."""
        super().__init__()
        self.sizes, self.activation = list(sizes), activation
        self._views: tuple[list[int], list[Any]] = [], []
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            layer = nn.Linear(inputs, outputs)
            if output_gain is not None:
                nn.init.orthogonal_(layer.weight, output_gain if index == len(sizes) - 2 else 2**0.5)
                nn.init.zeros_(layer.bias)
            for name, parameter in layer.named_parameters():
                self.register_parameter(f"{name}{index}", parameter)

    def _arrays(self, parameters: list[Tensor]) -> list[Any]:
        """Views of the parameters, which follow every update. A copied or moved module gets new ones."""
        if (addresses := [weight.data_ptr() for weight in parameters]) != self._views[0]:
            self._views = addresses, [weight.detach().numpy() for weight in parameters]
        return self._views[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": ([], [])}

    def forward(self, inputs: Tensor) -> Tensor:
        parameters: list[Any] = list(self._parameters.values())
        rows = inputs if inputs.dim() == 2 else inputs.reshape(-1, self.sizes[0])
        outputs: Tensor
        if torch.is_grad_enabled():
            outputs = _Perceptron.apply(self.activation, rows, *parameters)[-1]
        elif rows.shape[0] <= FEW_ROWS and _is_plain(rows) and not rows.requires_grad:
            outputs = torch.from_numpy(_layers(rows.numpy(), self._arrays(parameters), self.activation)[-1])
        else:
            outputs = _layers(rows, parameters, self.activation)[-1]
        return outputs if rows is inputs else outputs.view(*inputs.shape[:-1], self.sizes[-1])


def with_backward(network: nn.Module, rows: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
    """A network's outputs, and a function that takes their gradient and adds the parameters' to `.grad`.

    For a loss whose gradient is known in closed form. An `MLP` then needs no graph at all.
    """
    if type(network) is not MLP:
        with torch.enable_grad():
            outputs = network(rows)
        return outputs.detach(), outputs.backward
    parameters: list[Any] = list(network._parameters.values())
    with torch.set_grad_enabled(False):
        results = _layers(rows, parameters, network.activation)

    def backward(gradient: Tensor) -> None:
        with torch.set_grad_enabled(False):
            found = _backpropagate(gradient, parameters[::2], results, network.activation)[1]
            for weight, own in zip(parameters, found, strict=True):
                if weight.requires_grad:
                    weight.grad = own if weight.grad is None else weight.grad + own

    return results[-1], backward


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
