"""Values for text: a head on the policy, and a separate critic."""

from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor, nn

from alignrl import Location, Need, Setup
from alignrl_policy_gradient import LinearValue
from alignrl_text.model.sequences import Sequences

if TYPE_CHECKING:
    from alignrl_text.model.network import Network
    from alignrl_text.model.policy import Policy

PROMPT_WEIGHT = 0.5
"""The weight of the state that ends the prompt, beside the mean of the completion's states so far."""


class _HasTokens(Protocol):
    """A task that provides `Need.TOKENS`."""

    policy: Policy


def _unit_variance(states: Tensor) -> Tensor:
    """This makes all models alike: GPT-2's states have entries in the hundreds."""
    return nn.functional.rms_norm(states, states.shape[-1:], eps=1e-6)


class Readout(nn.Linear):
    """A linear layer for gradient descent, which starts at zero so that it adds no noise at first."""

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_unit_variance(input))


class _TextValue(LinearValue):
    def regressors(self, states: Tensor) -> Tensor:
        """One state mostly describes the next token. The mean so far remembers what has been said."""
        states = _unit_variance(states)
        counts = torch.arange(1, states.shape[1] + 1, device=states.device)
        return states.cumsum(1) / counts[:, None] + PROMPT_WEIGHT * states[:, :1]


class ValueHead(_TextValue):
    """A linear head on the policy's last hidden states. It shares the policy's pass, so it costs almost nothing."""

    name = "head"
    reads = Need.HIDDEN

    def network(self, run: Setup, outputs: int) -> nn.Module:
        return Readout(run.task.feature_size(self.reads), outputs)

    def body(self, run: Setup) -> tuple[dict[str, nn.Module], int]:
        return {}, run.task.feature_size(self.reads)

    def states(self, features: Tensor) -> Tensor:
        return features


class _Critic(nn.Module):
    def __init__(self, trunk: Network, outputs: int) -> None:
        super().__init__()
        self.trunk, self.readout = trunk, Readout(trunk.width, outputs)

    def forward(self, sequences: Sequences) -> Tensor:
        values: Tensor = self.readout(self.trunk.hidden_states(sequences))
        return values


class Critic(_TextValue):
    """A second transformer with a linear head, trained apart from the policy."""

    name = "critic"
    reads = Need.TOKENS

    model: Location = None
    """A causal model with the policy's tokenizer to start from. When unset, the policy. A reward model keeps its
    head, which least squares then scales and corrects."""

    def _load(self, run: Setup) -> Network:
        self.trunk, self.own_head = cast(_HasTokens, run.task).policy.trunk(self.model, "value.model")
        return self.trunk

    def network(self, run: Setup, outputs: int) -> nn.Module:
        return _Critic(self._load(run), outputs)

    def output_layer(self) -> tuple[Tensor, Tensor] | None:
        return (self.module.readout.weight, self.module.readout.bias) if isinstance(self.module, _Critic) else None

    def body(self, run: Setup) -> tuple[dict[str, nn.Module], int]:
        trunk = self._load(run)
        return {"trunk": trunk, "head": self.own_head or nn.Identity()}, trunk.width

    def states(self, features: Sequences) -> Tensor:
        return self.trunk.hidden_states(features)

    def prior(self, states: Tensor) -> Tensor:
        return super().prior(states) if self.own_head is None else self.own_head(states)[..., 0]
