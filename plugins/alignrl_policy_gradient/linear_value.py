"""Values whose last layer is linear, and so can be solved for in one step."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from torch import Tensor

from alignrl import Added, Setup, Value
from alignrl_policy_gradient.ridge import Ridge

LEAST_SQUARES = "a loop that fits values by least squares"


class LinearValue(Value):
    """A value whose last layer is a `Ridge`, which `network` puts in its module if `solves` is set."""

    fit: Annotated[Literal["least-squares", "gradient"], Added(before="gradient")] = "least-squares"
    """How the last layer learns. `least-squares` solves for it after each batch, and needs no learning rate.
    `gradient` starts it at zero and trains it with Adam."""

    def build(self, run: Setup, outputs: int = 1) -> None:
        self.processes = run.processes
        # A subclass's own loss or prediction, and another algorithm's loop, rest on gradient descent.
        plain = type(self).loss is Value.loss and type(self).predict is LinearValue.predict
        self.solves = plain and self.fit == "least-squares" and LEAST_SQUARES in run.algorithm.provided()
        super().build(run, outputs)
        ridges = [layer for layer in self.module.modules() if isinstance(layer, Ridge)]
        self.solves = bool(ridges)  # a subclass's own network may have none
        if ridges:
            [self.ridge] = ridges

    def states(self, features: Any) -> Tensor:
        """`[N, T, width]`: the costly part of a prediction."""
        states: Tensor = features
        return states

    def regressors(self, states: Tensor) -> Tensor:
        """`[N, T, width]`: what the last layer reads."""
        return states

    def prior(self, states: Tensor) -> Tensor | float:
        """`[N, T]`: a prediction that the last layer only corrects."""
        return 0.0

    def read(self, states: Tensor) -> Tensor:
        values: Tensor = self.prior(states) + self.ridge(self.regressors(states))
        return values

    def predict(self, features: Any) -> Tensor:
        return self.read(self.states(features)) if self.solves else super().predict(features)

    def solve(self, parts: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Fit a batch. Each part has `states`, and `[N, T]` targets and weights. Every process calls this."""
        samples = []
        for states, targets, weights in parts:
            real = weights > 0
            samples.append((self.regressors(states)[real], (targets - self.prior(states))[real], weights[real].float()))
        self.ridge.fit(samples, self.processes)
