"""A bandit whose pay comes from the run's rewards, as a text task's does, with none of a model's cost."""

import torch

import alignrl
from tests.bandit import Bandit


class Judged(Bandit):
    name = "judged"
    provides = {*Bandit.provides, alignrl.Need.TEXT}

    def collect(self, iteration, batch_size, group_size):
        rollout = super().collect(iteration, batch_size, group_size)
        with self.run.processes.together():
            [factor] = self.run.rewards[0].score([""], [iteration])
        rollout.batch.scores = rollout.batch.scores * torch.tensor(factor)
        return rollout
