"""The distributions of actions. Calling one turns a network's outputs into its parameters."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from alignrl_gym.spaces import Actions, Array

HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(nn.Module, ABC):
    """Sampling is in numpy, beside the environment; scoring is in torch."""

    size: int
    """How many outputs of the network it reads."""

    @abstractmethod
    def mode(self, outputs: Array) -> Array:
        """The likeliest action of each row."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """`[*shape, size]`, such that `mode(outputs + noise)` is a sample."""

    @abstractmethod
    def logprobs(self, parameters: Tensor, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, parameters: Tensor) -> Tensor: ...

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old ‖ new)."""


class Categorical(Distribution):
    """One choice among `size`. Its parameters are the log-probabilities."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(-1)

    def mode(self, outputs: Array) -> Array:
        return outputs.argmax(-1)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.gumbel(size=(*shape, self.size))

    def logprobs(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return parameters.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        return -(parameters.exp() * parameters).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return (old.exp() * (old - new)).sum(-1)


class Categoricals(Categorical):
    """Several independent choices, with their log-probabilities side by side."""

    def __init__(self, counts: list[int]) -> None:
        super().__init__(sum(counts))
        self.counts, self.offsets = counts, np.cumsum([0, *counts[:-1]])

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.cat([part.log_softmax(-1) for part in outputs.split(self.counts, -1)], -1)

    def mode(self, outputs: Array) -> Array:
        return np.stack([part.argmax(-1) for part in np.split(outputs, self.offsets[1:], -1)], -1)

    def logprobs(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return parameters.gather(-1, actions + actions.new_tensor(self.offsets)).sum(-1)


class Gaussian(Distribution):
    """Independent normals, whose spread is learned and is the same in every state. Parameters: means, then log σ."""

    def __init__(self, size: int, std: float = 1.0) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs, self.log_std.expand_as(outputs)], -1)

    def mode(self, outputs: Array) -> Array:
        return outputs

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        std: Array = self.log_std.detach().exp().cpu().numpy()
        return rng.standard_normal((*shape, self.size), np.float32) * std

    def logprobs(self, parameters: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        return -(0.5 * ((actions - mean) / log_std.exp()).square() + log_std + HALF_LOG_TAU).sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        return (parameters.chunk(2, -1)[1] + (0.5 + HALF_LOG_TAU)).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        shrink = old_log_std - log_std
        return (0.5 * ((2 * shrink).expm1() + ((old_mean - mean) / log_std.exp()).square()) - shrink).sum(-1)


def distribution_for(actions: Actions, std: float = 1.0) -> Distribution:
    if actions.count is not None:
        return Categorical(actions.count)
    if actions.choices is not None:
        return Categoricals(actions.choices[1].tolist())
    return Gaussian(math.prod(actions.space.shape or ()), std)
