"""The one on-policy loop. PPO and its relatives are presets of it."""

from collections.abc import Iterator, Mapping, Set

import torch

from alignrl import Algorithm, Batch, Component, Iteration, Need, Objective, Optimizer, Scores, Setup, State, UserError
from alignrl_policy_gradient.advice import Adviser
from alignrl_policy_gradient.averaging import Means, explained_variance, loss_weights, whiten, with_diagnostics
from alignrl_policy_gradient.critic import Critic
from alignrl_policy_gradient.kl import adapted_coefficient
from alignrl_policy_gradient.linear_value import LEAST_SQUARES
from alignrl_policy_gradient.options import LoopOptions
from alignrl_policy_gradient.scoring import annotate
from alignrl_policy_gradient.splitting import Part, minibatch_rows, parts_of
from alignrl_policy_gradient.spread import Spread
from alignrl_policy_gradient.update import Update, check_shape


class PolicyGradient(LoopOptions, Algorithm):
    """Collect a batch, score it, estimate advantages, and let the objective move the policy."""

    uses = {"advantage", "objective"}
    needs = {Need.ROLLOUTS}
    parallel = True
    evaluates_start = True

    @property
    def _first_beta(self) -> float:
        return self.kl_relative if self.kl_coef is None else self.kl_coef

    def needed(self) -> Set[str]:
        wanted = {
            Need.REFERENCE: self._first_beta > 0,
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
        if self.kl_target is not None and not self._first_beta:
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
        self.beta, self.steps = self._first_beta, 0
        self.reward_spread, self.advantage_spread = Spread(run.processes), Spread(run.processes)
        self.adviser = Adviser(run, self)

    @property
    def kl_price(self) -> float:
        """β now. A relative one is measured against the rewards or, in the loss, against the advantages."""
        if self.kl_coef is not None:
            return self.beta
        if self.kl_in == "reward":
            return self.beta * self.reward_spread.deviation
        return self.beta * (1 if self.whiten else self.advantage_spread.deviation)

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
            means.add({"reward": batch.masked(batch.scores).sum(1), "length": batch.lengths})
            if not self.entropy_coef and Need.ENTROPY not in self.objective.needed():
                means.add({"entropy": -batch.logprobs}, batch)  # the same in expectation, and free
            if Need.REFERENCE in run.needs:
                means.add({"kl": batch.kl.sum(1), "kl_coef": self.kl_price})

        metrics = dict.fromkeys(["reward", "kl", "length", "entropy", "explained_variance"]) | {"steps": self.steps}
        metrics |= means.result(run.processes)
        metrics |= rollout.metrics | {"updates": updates, "learning_rate": learning_rate}
        self.adviser.watch(iteration, batch, metrics, rollout.warnings)
        if self.kl_target is not None and metrics["kl"] is not None:
            self.beta = adapted_coefficient(self.beta, metrics["kl"], self.kl_target, self.kl_adapt_rate)
        samples = [line | {"logprob": float(batch.logprobs[row].sum())} for row, line in rollout.samples.items()]
        return Iteration(metrics, samples)

    def _minibatches(self, batch: Batch, iteration: int, epoch: int) -> Iterator[list[Part]]:
        if self.minibatches == 1:  # making a generator would be a twentieth of a small network's update
            yield parts_of(batch, torch.arange(len(batch), device=self.run.device), self.run)
            return
        rng = self.run.rng("minibatches", iteration, epoch)
        for rows in minibatch_rows(batch.group, self.minibatches, rng, self.run):
            yield parts_of(batch, rows, self.run)

    def _score(self, batch: Batch, iteration: int) -> Scores | None:
        run = self.run
        needs = {need for need in run.needs if need != Need.ENTROPY or need in self.advantage.needed()}
        wanted_early = needs & {Need.CRITIC, Need.REFERENCE, Need.ENTROPY, Need.OLD_LOGPROBS, Need.TRUST_REGION}
        if run.task.independent_steps:
            annotate(batch, parts_of(batch, torch.arange(len(batch), device=run.device), run), run, self.critic, needs)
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
        if self.beta and self.kl_in == "reward":
            if self.kl_coef is None:
                self.reward_spread.observe(batch.rewards.sum(1), batch.group if self.group_size > 1 else None)
            batch.rewards = batch.rewards - self.kl_price * batch.kl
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
        if not self.whiten and (self.normalize_loss or self.kl_coef is None):
            self.advantage_spread.observe(batch.advantages.sum(1) / batch.lengths)
        if self.critic is not None:
            self.critic.rescale(batch)
            if (explained := explained_variance(batch, self.run.processes)) is not None:
                means.add({"explained_variance": explained})

        horizon = self.run.task.horizon or batch.mask.shape[1]
        vars(batch)["loss_weight"], vars(batch)["loss_share"] = loss_weights(batch.mask, self.aggregation, horizon)

    def _improve(self, batch: Batch, iteration: int, means: Means, first_scores: Scores | None) -> int:
        """Run the epochs, and return how many updates were made."""
        unit = (self.advantage_spread.deviation or 1) if self.normalize_loss else 1
        if self.run.task.independent_steps and self.objective.stepwise:
            batch = batch.as_steps()
            batch.group = torch.arange(len(batch), device=self.run.device)
        updates = 0
        for epoch in range(self.epochs):
            for parts in self._minibatches(batch, iteration, epoch):
                update = Update(self.run, self, self.optimizer, self.critic, parts, means, self.kl_price, unit)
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
        scales = {name: scale.state() for name, scale in self._scales().items()}
        return {"optimizer": self.optimizer.state(), "beta": self.beta, "steps": self.steps, "scales": scales}

    def load_state(self, state: State) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.beta, self.steps = state["beta"], state["steps"]
        for name, saved in state.get("scales", {}).items():  # format 1 has none, and its runs use none
            self._scales()[name].load_state(saved)

    def _scales(self) -> dict[str, Spread | Critic]:
        scales: dict[str, Spread | Critic] = {"rewards": self.reward_spread, "advantages": self.advantage_spread}
        return scales if self.critic is None else scales | {"values": self.critic}
