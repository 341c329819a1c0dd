"""The one on-policy loop. PPO and its relatives are presets of it."""

from collections.abc import Iterator, Mapping, Set

import torch

from alignrl import Algorithm, Batch, Component, Iteration, Need, Objective, Optimizer, Scores, Setup, State, UserError
from alignrl_policy_gradient.averaging import Means, explained_variance, loss_weights, whiten, with_diagnostics
from alignrl_policy_gradient.kl import sampled_kl
from alignrl_policy_gradient.minibatches import MicroBatch, micro_batches_of, minibatch_rows
from alignrl_policy_gradient.options import LoopOptions
from alignrl_policy_gradient.reward_scale import RewardScale
from alignrl_policy_gradient.scoring import annotate
from alignrl_policy_gradient.update import Update, check_shape
from alignrl_policy_gradient.values.critic import Critic
from alignrl_policy_gradient.values.linear import LEAST_SQUARES
from alignrl_policy_gradient.warnings import Monitor


class PolicyGradient(LoopOptions, Algorithm):
    """Collect a batch, score it, estimate advantages, and let the objective move the policy."""

    uses = {"advantage", "objective"}
    needs = {Need.ROLLOUTS}
    parallel = True
    evaluates_start = True

    def needed(self) -> Set[str]:
        wanted = {
            Need.REFERENCE: self.first_beta > 0,
            Need.ENTROPY: self.entropy_coef > 0,
            Need.SHARED_STARTS: self.group_size > 1,
        }
        return {*self.needs, *(need for need, is_wanted in wanted.items() if is_wanted)}

    def provided(self) -> Set[str]:
        return {Need.OLD_LOGPROBS, LEAST_SQUARES, *([Need.GROUPS] if self.group_size > 1 else [])}

    def verify(self, chosen: Mapping[str, Component]) -> None:
        groups, extra = divmod(self.batch_size, self.group_size)
        if extra:
            raise UserError(
                f"algorithm.batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size})."
            )
        if self.minibatches > groups:
            raise UserError(f"algorithm.minibatches ({self.minibatches}) is more than the batch's {groups} groups.")
        if self.kl_target is not None and not self.first_beta:
            raise UserError("algorithm.kl_target scales algorithm.kl_coef, which must start above 0.")
        if self.kl_coef is not None and self.kl_relative != type(self).model_fields["kl_relative"].default:
            raise UserError(
                f"algorithm.kl_coef ({self.kl_coef}) takes the place of algorithm.kl_relative. "
                "To use kl_relative, set algorithm.kl_coef=none."
            )

    def setup(self, run: Setup) -> None:
        super().setup(run)
        assert run.advantage is not None and run.objective is not None
        if run.sharded and Need.TRUST_REGION in run.needs:
            raise UserError(
                f"The objective '{run.objective.name}' needs second derivatives, which shard=true cannot give."
            )
        self.advantage, self.objective = run.advantage, run.objective
        groups: list[tuple[list[torch.nn.Parameter], float | None]] = [(run.task.parameters(), None)]
        self.critic = None if run.value is None else Critic(run, self)
        if run.value is not None:
            groups.append((list(run.value.module.parameters()), run.value.learning_rate))
        self.optimizer = Optimizer(self, groups, run)
        self.scale, self.steps = RewardScale(self, run.processes), 0
        self.monitor = Monitor(run, self)

    def iterate(self, iteration: int) -> Iteration:
        run, means = self.run, Means()
        learning_rate = self.optimizer.schedule(iteration, run.settings.iterations)
        rollout = run.task.collect(iteration, self.batch_size, self.group_size)
        batch = rollout.batch
        steps = int(run.processes.sum(batch.mask.sum()))
        self.steps += steps
        updates = 0
        if steps:
            first_scores = self._score(batch, iteration)
            self.estimate(batch, means)
            updates = self._improve(batch, iteration, means, first_scores)
            if self.critic is not None:
                self.critic.solve(batch, means)
            self._record(batch, means)

        metrics = dict.fromkeys(["reward", "kl", "length", "entropy", "explained_variance"]) | {"steps": self.steps}
        metrics |= means.result(run.processes)
        metrics |= rollout.metrics | {"updates": updates, "learning_rate": learning_rate}
        self.monitor.watch(iteration, batch, metrics, rollout.warnings)
        self.scale.steer(metrics["kl"])
        samples = [line | {"logprob": float(batch.logprobs[row].sum())} for row, line in rollout.samples.items()]
        return Iteration(metrics, samples)

    def _record(self, batch: Batch, means: Means) -> None:
        means.add({"reward": batch.masked(batch.scores).sum(1), "length": batch.lengths})
        if not self.entropy_coef and Need.ENTROPY not in self.objective.needed():
            means.add({"entropy": -batch.logprobs}, batch)  # the same in expectation, and free
        if Need.REFERENCE in self.run.needs:
            means.add({"kl": batch.kl.sum(1), "kl_coef": self.scale.kl_price})
        if (sampled := batch.tensors().get("sampler_logprobs")) is not None:
            means.add({"sampler_kl": sampled_kl(batch.logprobs - sampled)}, batch)

    def _minibatches(self, batch: Batch, iteration: int, epoch: int) -> Iterator[list[MicroBatch]]:
        if self.minibatches == 1:  # making a generator would be a twentieth of a small network's update
            yield micro_batches_of(batch, torch.arange(len(batch), device=self.run.device), self.run)
            return
        rng = self.run.rng("minibatches", iteration, epoch)
        for rows in minibatch_rows(batch.group, self.minibatches, rng, self.run):
            yield micro_batches_of(batch, rows, self.run)

    def _score(self, batch: Batch, iteration: int) -> Scores | None:
        run = self.run
        needs = {need for need in run.needs if need != Need.ENTROPY or need in self.advantage.needed()}
        wanted_early = needs & {Need.CRITIC, Need.REFERENCE, Need.ENTROPY, Need.OLD_LOGPROBS, Need.TRUST_REGION}
        if run.task.independent_steps:
            annotate(
                batch,
                micro_batches_of(batch, torch.arange(len(batch), device=run.device), run),
                run,
                self.critic,
                needs,
            )
        elif wanted_early or self.epochs * self.minibatches > 1:
            # In the first epoch's layout, where rounding is the same and the first ratio is exactly 1.
            minibatches = list(self._minibatches(batch, iteration, 0))
            # A kept graph is of use only to the ordinary step, and FSDP expects each pass's backward to follow it.
            keeps = type(self.objective).step is Objective.step and minibatches[0] and not run.sharded
            parts = [part for parts in minibatches for part in parts]
            return annotate(batch, parts, run, self.critic, needs, run.needs if keeps else None)
        return None

    @torch.no_grad()
    def estimate(self, batch: Batch, means: Means) -> None:
        """Fill in a scored batch's rewards, advantages, value targets and loss weights."""
        batch.rewards = batch.masked(batch.scores)
        if self.unfinished_penalty:
            capped = batch.terminated & ~batch.finished
            batch.rewards = batch.rewards - self.unfinished_penalty * (batch.last_step & capped[:, None])
        returns = batch.rewards.sum(1)
        self.scale.observe_returns(batch, returns)
        if self.first_beta and self.kl_in == "reward":
            batch.rewards = batch.rewards - self.scale.kl_price * batch.kl
        if self.critic is not None:
            self.critic.calibrate(batch)

        advantages = batch.targets = torch.zeros_like(batch.rewards)
        if len(batch):
            advantages, diagnostics = with_diagnostics(self.advantage.estimate(batch))
            check_shape(advantages, batch, f"The advantage '{self.advantage.name}'")
            means.add(diagnostics, batch)
            if self.run.value is not None:
                batch.targets = batch.masked(self.advantage.targets(batch, advantages))
        batch.advantages = (
            whiten(advantages, batch.mask, self.run.processes) if self.whiten else batch.masked(advantages)
        )
        self.scale.observe_advantages(batch)
        self.optimizer.batch_weight = self.scale.batch_weight(batch, returns, advantages)
        if self.critic is not None:
            self.critic.rescale(batch)
            if (explained := explained_variance(batch, self.run.processes)) is not None:
                means.add({"explained_variance": explained})

        horizon = self.run.task.horizon or batch.mask.shape[1]
        vars(batch)["loss_weight"], vars(batch)["loss_share"] = loss_weights(batch.mask, self.aggregation, horizon)

    def _improve(self, batch: Batch, iteration: int, means: Means, first_scores: Scores | None) -> int:
        """Run the epochs, and return how many updates were made."""
        if self.run.task.independent_steps and self.objective.stepwise:
            batch = batch.as_steps()
            batch.group = torch.arange(len(batch), device=self.run.device)
        updates = 0
        for epoch in range(self.epochs):
            for parts in self._minibatches(batch, iteration, epoch):
                update = Update(self.run, self, self.optimizer, self.critic, parts, means, self.scale)
                update.first_scores, first_scores = first_scores, None
                means.add(self.objective.step(update))
                if update.stopped:
                    return updates
                updates += 1
        if not hasattr(batch, "logprobs"):  # the only update scored the batch itself
            batch.logprobs = torch.zeros_like(batch.scores)
            for part in (part for part in parts if part.counts):
                batch.logprobs[part.rows] = part.batch.logprobs
        return updates

    def state(self) -> State:
        critic = {} if self.critic is None else {"critic": self.critic.state()}
        return {"optimizer": self.optimizer.state(), "steps": self.steps} | self.scale.state() | critic

    def load_state(self, state: State) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.scale.load_state(state)
        self.steps = state["steps"]
        if self.critic is not None and "critic" in state:  # format 1 did not normalize values
            self.critic.load_state(state["critic"])
