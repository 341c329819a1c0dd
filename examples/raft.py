"""A whole algorithm with a loop of its own: RAFT (Dong et al., 2023, "Reward rAnked FineTuning").

alignrl check raft --plugin examples/raft.py
alignrl train toy algorithm.name=raft --plugin examples/raft.py
"""

import torch
from pydantic import PositiveInt

import alignrl
from alignrl import Need


class RAFT(alignrl.OptimizerOptions, alignrl.Algorithm):
    """Sample several episodes from each start, and imitate the best."""

    name = "raft"
    needs = {Need.ROLLOUTS, Need.EPISODES, Need.SHARED_STARTS}
    evaluates_start = True

    batch_size: PositiveInt = 64
    """Completions, or an environment's steps, per iteration."""
    best_of: PositiveInt = 8
    """How many episodes compete for each start."""

    def verify(self, chosen):
        if self.batch_size % self.best_of:
            raise alignrl.UserError("algorithm.batch_size must be a multiple of algorithm.best_of.")

    def setup(self, run):
        super().setup(run)
        self.optimizer = alignrl.Optimizer(self, [(run.task.parameters(), None)], run)

    def iterate(self, iteration):
        task = self.run.task
        self.optimizer.schedule(iteration, self.run.settings.iterations)
        rollout = task.collect(iteration, self.batch_size, self.best_of)
        batch = rollout.batch
        if not len(batch):  # no completion got a score
            return alignrl.Iteration(rollout.metrics)
        returns = batch.masked(batch.scores).sum(1)
        in_group = batch.group.unique()[:, None] == batch.group
        best = batch[torch.where(in_group, returns, -torch.inf).argmax(1)]

        total = 0.0
        for rows in task.micro_batches(best) or [slice(None)]:
            micro_batch = best[rows]
            loss = -micro_batch.masked(task.score(micro_batch, set()).logprobs).sum() / best.mask.sum()
            loss.backward()
            total += loss.item()
        self.optimizer.step(total)
        return alignrl.Iteration({"reward": returns.mean().item(), "loss": total} | rollout.metrics)

    def state(self):
        return self.optimizer.state()

    def load_state(self, state):
        self.optimizer.load_state(state)
