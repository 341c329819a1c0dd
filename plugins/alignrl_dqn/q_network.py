"""A value as a Q-network."""

from torch import Tensor, nn
from torch.func import functional_call

from alignrl import Value


class QNetwork(nn.Module):
    """From `[N, ...]` features to `[N, actions]`, through the value's own `predict`."""

    def __init__(self, value: Value) -> None:
        super().__init__()
        self.module, self.predict = value.module, value.predict

    def forward(self, features: Tensor) -> Tensor:
        return self.predict(features.unsqueeze(1)).reshape(len(features), -1)

    def with_weights(self, twin: nn.Module, features: Tensor) -> Tensor:
        """`forward`, with the parameters and buffers of a copy of the value's module."""
        tensors = dict(twin.named_parameters("module")) | dict(twin.named_buffers("module"))
        values: Tensor = functional_call(self, tensors, features)
        return values
