"""Values whose last layer is linear, and so can be solved for in one step."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from alignrl import Added, Batch, Setup, Value
from alignrl_policy_gradient.values.ridge import PENALTY_RANGE, Ridge

LEAST_SQUARES = "a loop that fits values by least squares"
STEPS_PER_ROW = 32
"""A row's steps are much alike, so this many stand for them all. That bounds the memory and the time of a fit."""


class Design(NamedTuple):
    """What a fit needs of some rows, at the K steps that `steps` marks."""

    steps: Tensor
    regressors: Tensor
    priors: Tensor
    weights: Tensor


class LinearValue(Value):
    """V = a fitted multiple of `prior`, plus a ridge regression on `regressors`. Both read `states`."""

    fit: Annotated[Literal["least-squares", "gradient"], Added(before="gradient")] = "least-squares"
    """How the last layer learns. `least-squares` solves for it after each batch, and needs no learning rate.
    `gradient` starts it at zero and trains it with Adam."""

    def build(self, run: Setup, outputs: int = 1) -> None:
        # A subclass's own network, prediction or loss rests on gradient descent, and so does another algorithm's loop.
        methods = {"body", "network", "predict", "loss"}
        own = "body" not in vars(next(cls for cls in type(self).__mro__ if methods & vars(cls).keys()))
        self.solves = self.fit == "least-squares" and not own and LEAST_SQUARES in run.algorithm.provided()
        if not self.solves:
            super().build(run, outputs)
            return
        body, width = self.body(run)
        self.processes, self.ridge, self.prior_fit = run.processes, Ridge(width), Ridge(1, PENALTY_RANGE[0])
        self.module = nn.ModuleDict(body | {"ridge": self.ridge, "prior_fit": self.prior_fit}).to(run.device)

    @abstractmethod
    def body(self, run: Setup) -> tuple[dict[str, nn.Module], int]:
        """The modules behind `states` and `prior`, which gradient descent trains, and the width of the regressors."""

    @abstractmethod
    def states(self, features: Any) -> Tensor:
        """`[N, T, ...]`: the costly part of a prediction."""

    @abstractmethod
    def regressors(self, states: Tensor) -> Tensor:
        """`[N, T, width]`"""

    def prior(self, states: Tensor) -> Tensor:
        """`[N, T]`: a prediction to start from, in any units."""
        return states.new_zeros(states.shape[:2])

    def predict(self, features: Any) -> Tensor:
        return self.read(self.states(features)) if self.solves else super().predict(features)

    def read(self, states: Tensor) -> Tensor:
        values: Tensor = self.scaled_prior(self.prior(states)) + self.ridge(self.regressors(states))
        return values

    def scaled_prior(self, priors: Tensor) -> Tensor:
        scaled: Tensor = self.prior_fit(priors[..., None]) if self.prior_fit.is_fitted else priors
        return scaled

    def design(self, states: Tensor, batch: Batch) -> Design:
        strides = (batch.lengths[:, None] + STEPS_PER_ROW - 1) // STEPS_PER_ROW
        steps = batch.mask & (torch.arange(batch.mask.shape[1], device=strides.device) % strides == 0)
        return Design(
            steps, self.regressors(states)[steps], self.prior(states)[steps], (steps * strides)[steps].float()
        )

    def fit_prior(self, parts: Sequence[tuple[Design, Tensor]]) -> None:
        """Bring the prior to the units of the `[N, T]` targets. Every process calls this."""
        if any(self.processes.gather(any(bool(one.priors.any()) for one, _ in parts))):
            samples = [(one.priors[:, None], targets[one.steps], one.weights) for one, targets in parts]
            self.prior_fit.fit(samples, self.processes)

    def solve(self, parts: Sequence[tuple[Design, Tensor]]) -> None:
        """Fit one batch's `[N, T]` targets. Every process calls this."""
        self.fit_prior(parts)
        left = [
            (one.regressors, targets[one.steps] - self.scaled_prior(one.priors), one.weights) for one, targets in parts
        ]
        self.ridge.fit(left, self.processes)
