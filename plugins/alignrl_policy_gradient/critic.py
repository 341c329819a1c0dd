"""The run's value as the loop uses it: in the reward's units outside, and in standard units inside."""

from typing import Any

import torch
from torch import Tensor

from alignrl import Batch, Need, Scores, Setup, State, Value
from alignrl_policy_gradient.advantages import discounted_sums
from alignrl_policy_gradient.averaging import Means, moments
from alignrl_policy_gradient.linear_value import LinearValue
from alignrl_policy_gradient.options import LoopOptions
from alignrl_policy_gradient.splitting import Part

MEMORY = 10
"""The targets' mean and variance are those of about this many iterations."""


def value_features(run: Setup, batch: Batch, scores: Scores | None) -> Any:
    """What the run's value reads. `scores` is needed only if that is the policy's hidden states."""
    assert run.value is not None
    if run.value.reads != Need.HIDDEN:
        return run.task.features(batch, run.value.reads)
    return (scores or run.task.score(batch, {Need.HIDDEN})).hidden


def predict_values(run: Setup, batch: Batch, scores: Scores | None) -> Tensor:
    """`[N, T]`: the output of the value's own network."""
    assert run.value is not None
    return run.value.predict(value_features(run, batch, scores))


class Critic:
    """V = offset + scale · the network's output, where those are the mean and the deviation of recent targets.

    The rewards are left as they are, so the task does not change. A value that is fitted by least squares finds its
    own scale, and keeps the first offset. One with a `predict` of its own is taken at its word.
    """

    def __init__(self, run: Setup, options: LoopOptions) -> None:
        assert run.value is not None
        self.run, self.options, self.value = run, options, run.value
        self.value.build(run)
        self.linear = self.value if isinstance(self.value, LinearValue) and self.value.solves else None
        self.own_units = type(self.value).predict not in (Value.predict, LinearValue.predict)
        self.moves_policy = options.value_trains_policy and self.value.reads == Need.HIDDEN
        self.descends = self.moves_policy or any(weight.requires_grad for weight in self.value.module.parameters())
        """Whether its loss has anything to train."""
        self.offset, self.variance, self.batches = 0.0, 1.0, 0
        self._assessed: list[tuple[Tensor, Tensor]] = []

    @property
    def loss_factor(self) -> float:
        return self.options.value_coef / (self.variance or 1)

    def _in_reward_units(self, outputs: Tensor) -> Tensor:
        if self.own_units or not self.batches:
            return outputs
        return self.offset + (outputs if self.linear else self.variance**0.5 * outputs)

    def predict(self, batch: Batch, scores: Scores | None) -> Tensor:
        """`[N, T]`"""
        features = value_features(self.run, batch, scores)
        if self.value.reads == Need.HIDDEN and not self.moves_policy:
            features = features.detach()
        return self._in_reward_units(self.value.predict(features))

    def assess(self, part: Part, scores: Scores) -> Tensor:
        """`predict` before the update. It keeps what `solve` will need, which saves that a pass."""
        if self.linear is None:
            return self.predict(part.batch, scores)
        states = self.linear.states(value_features(self.run, part.batch, scores)).detach()
        if part.counts:
            self._assessed.append((part.rows, states))
        return self._in_reward_units(self.linear.read(states))

    def calibrate(self, batch: Batch) -> None:
        """Give the first batch's values the mean and the scale of its returns, as no targets have been seen yet."""
        if self.batches or not self.options.normalize_values:
            return
        returns = discounted_sums(batch.rewards, batch.gamma)
        unexplained = returns - batch.values if self.linear else returns
        self.offset, self.variance = moments(unexplained, batch.mask, self.run.processes)
        self.batches = 1
        batch.values = batch.masked(self._in_reward_units(batch.values))
        batch.bootstrap = torch.where(batch.terminated, 0, self._in_reward_units(batch.bootstrap))

    def rescale(self, batch: Batch) -> None:
        """Take the batch's targets into the running mean and variance."""
        if not self.options.normalize_values or not self.options.value_coef:
            return
        mean, variance = moments(batch.targets, batch.mask, self.run.processes)
        share, shift = 1 / min(self.batches, MEMORY), 0 if self.linear else mean - self.offset
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        self.offset += share * shift
        self.batches += 1

    @torch.no_grad()
    def solve(self, batch: Batch, means: Means) -> None:
        """After the update, fit a least-squares value to the batch."""
        assessed, self._assessed = self._assessed, []
        if not self.descends:
            means.add({"value_loss": self.value.loss(batch.values, batch)}, batch)
        if self.linear is None or not self.options.value_coef:
            return
        targets, limit = batch.targets, self.value.clip
        if limit is not None:
            targets = targets.clamp(batch.values - limit, batch.values + limit)
        self.linear.solve([(states, targets[rows] - self.offset, batch.mask[rows]) for rows, states in assessed])

    def state(self) -> State:
        return {"offset": self.offset, "variance": self.variance, "batches": self.batches}

    def load_state(self, state: State) -> None:
        self.offset, self.variance, self.batches = state["offset"], state["variance"], state["batches"]
