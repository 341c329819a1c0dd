"""The `gym` task."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from alignrl import Component, Need
from alignrl_gym.base import EnvTask, environment_of
from alignrl_gym.distributions import Distribution, distribution_for
from alignrl_gym.envs import Steps
from alignrl_gym.mlp import MLP, Activation
from alignrl_gym.normalizer import Normalizer
from alignrl_gym.policy import Policy

WARM_UP_STEPS = 512
# A small last layer makes the first policy nearly uniform.
OUTPUT_GAIN = 0.01


class GymTask(EnvTask):
    """A Gymnasium environment, with a multilayer perceptron as the policy."""

    name = "gym"

    hidden: list[PositiveInt] = [64, 64]
    """The widths of the policy's hidden layers."""
    activation: Activation = "tanh"
    """What follows each of the policy's hidden layers."""
    initial_std: PositiveFloat = 1.0
    """The standard deviation that continuous actions start with."""
    normalize_observations: bool = False
    """Scale each entry of the observation by its running mean and deviation, which are saved with the policy."""
    reward_scale: PositiveFloat = 1.0
    """Multiply the rewards that are learned from, to keep values near 1. Reported returns are never scaled."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        if Need.ROLLOUTS not in chosen["algorithm"].needed():
            return {"value": "mlp"}
        loop = {"batch_size": 2048, "epochs": 10, "minibatches": 8, "learning_rate": 1e-3, "max_grad_norm": 0.5}
        return {"iterations": 50, "value": "mlp", "algorithm": loop | {"adam_epsilon": 1e-5}}

    def policy_network(self, outputs: int) -> nn.Module:
        return MLP([self.encode.size, *self.hidden, outputs], self.activation, OUTPUT_GAIN)

    def action_distribution(self) -> Distribution:
        return distribution_for(self.decode, self.initial_std)

    @classmethod
    def load_policy(cls, folder: Path) -> Any:
        return Policy.load_or_rebuild(folder, lambda run: cast(Policy, environment_of(run.task).policy), task=cls)

    def for_training(self, steps: Steps) -> Steps:
        if self.normalizer is not None:
            self.normalizer.observe(torch.from_numpy(steps.observations[steps.real]))
        return steps._replace(rewards=steps.rewards * self.reward_scale)

    def build_normalizer(self) -> Normalizer | None:
        """Its first scale comes from random actions, so that the first batch is not seen unscaled."""
        if not self.normalize_observations:
            return None
        distribution, normalizer = self.action_distribution(), Normalizer(self.encode.size)
        rng = self.run.rng("warm-up")
        with closing(self.open_envs(self.num_envs)) as envs:
            envs.reset(self.seed("warm-up"))
            steps = envs.run(
                lambda _: distribution.mode(distribution.noise(rng, (envs.count,))), -(-WARM_UP_STEPS // envs.count)
            )
        normalizer.observe(torch.from_numpy(np.concatenate(steps.observations)))
        normalizer.refresh()
        return normalizer.to(self.run.device)
