"""Loops that collect their batches in their own way, written against public names alone."""

import torch

import alignrl
from alignrl import BatchField, Need, Rollout
from alignrl_policy_gradient import GRPO, PPO, episode_returns, group_centred, group_sums

BASELINE = BatchField("baseline", per="row")


def total_scores(batch):
    return batch.masked(batch.scores).sum(1)


class Dynamic(GRPO):
    """Draws until enough groups have rewards that differ, and trains on exactly that many."""

    name = "dynamic"
    wanted: int = 3

    def collect(self, iteration):
        processes, draws = self.run.processes, []
        for _ in range(6):
            drawn = super().collect(iteration)
            spread = group_sums(group_centred(total_scores(drawn.batch), drawn.batch.group).abs(), drawn.batch.group)
            draws.append(drawn.select(spread > 0, processes))
            joined = Rollout.join(draws, processes)
            if len(groups := joined.groups(processes)) >= self.wanted:
                break
        return joined.select(
            torch.isin(joined.batch.group, joined.batch.group.new_tensor(groups[: self.wanted])), processes
        )


class OverGreedy(alignrl.Advantage):
    name = "over-greedy"

    def estimate(self, batch):
        return (episode_returns(batch) - batch.baseline)[:, None].expand_as(batch.mask)


class ReMax(PPO):
    """The baseline is the return of a greedy episode from the same start."""

    name = "remax"
    needs = {*PPO.needs, Need.CHOSEN_STARTS}

    def defaults(self, chosen):
        return {"advantage": OverGreedy, "objective": "ppo-clip"}

    def collect(self, iteration):
        rollout = super().collect(iteration)
        greedy = self.run.task.collect_from(iteration, list(rollout.starts.values()), greedy=True).batch
        found = greedy.group.tolist(), episode_returns(greedy.replace(rewards=greedy.scores)).tolist()
        ids, shares = list(rollout.starts), self.run.processes.gather(found)
        baselines = {ids[place]: value for share in shares for place, value in zip(*share, strict=True)}
        rollout.batch.declare(BASELINE, greedy.scores.new_tensor([baselines[i] for i in rollout.batch.group.tolist()]))
        return rollout


class Curriculum(PPO):
    """Plays the starts whose last return was lowest."""

    name = "curriculum"
    needs = {*PPO.needs, Need.CHOSEN_STARTS}

    def setup(self, run):
        super().setup(run)
        self.latest = [-1e9] * min(run.task.start_count or 5, 5)

    def collect(self, iteration):
        starts = sorted(range(len(self.latest)), key=self.latest.__getitem__)[:3]
        rollout = self.run.task.collect_from(iteration, starts, self.group_size)
        for share in self.run.processes.gather((rollout.batch.group.tolist(), total_scores(rollout.batch).tolist())):
            for group, score in zip(*share, strict=True):
                self.latest[rollout.starts[group]] = score
        return rollout

    def state(self):
        return super().state() | {"latest": self.latest}

    def load_state(self, state):
        super().load_state(state)
        self.latest = list(state["latest"])
