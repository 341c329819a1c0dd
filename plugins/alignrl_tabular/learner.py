"""What Monte Carlo and temporal-difference methods share: playing episodes in many runs, and summing them up."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from alignrl import Added, Component, Iteration, Metrics, Need, Probability, Setup, UserError
from alignrl_gym import Envs, NameOrLocation
from alignrl_tabular.arrays import Floats, Ints
from alignrl_tabular.base import TabularAlgorithm
from alignrl_tabular.chains import Chain
from alignrl_tabular.compiling import compiled, on_lists
from alignrl_tabular.exact import ConvergenceError, as_probabilities, expected_return, finish_probability, start_value
from alignrl_tabular.job import Job
from alignrl_tabular.rows import pick
from alignrl_tabular.sampling import AS_GIVEN, EnvWorld, Simulator, World, choose
from alignrl_tabular.task import exact_figures, policy_figures

MAX_ENTRIES = 10**9
WORTH_COMPILING = 400_000
"""Python takes about as long over this many steps as numba does to compile a loop."""
COPIES_PER_STEP = 10
STEPS_PER_SOLVE = 10_000
"""Scoring a policy exactly takes about as long as this many steps, however small the model is."""


def annealed(first: float, final: float | None, half_life: float, episodes: Ints) -> Floats:
    """A rate for each episode, which halves its distance to `final` every `half_life` episodes."""
    final = first if final is None else final
    return np.asarray(final + (first - final) * 0.5 ** (episodes / half_life), np.float64)


def standard_error(runs: Floats) -> Any:
    with np.errstate(invalid="ignore"):
        return runs.std(0, ddof=1) / np.sqrt(np.ma.count(runs, 0))


class Learner(TabularAlgorithm):
    """Learns from episodes: drawn from the model where there is one, and otherwise from the environment."""

    needs = {Need.ENVIRONMENT}
    repeats_option = "runs"
    metric_labels = {"reward_mean": "over all greedy policies", "finishes_mean": "share of their episodes that end"}

    episodes: PositiveInt = 100
    """Episodes in an iteration, in each run."""
    runs: PositiveInt = 1
    """Independent learners. Metrics and estimates are their means."""
    initial_value: float = 0.0
    """What every estimate starts at. A high one makes greedy methods explore."""

    _envs: Envs | None = None

    @abstractmethod
    def learn(self, job: Job, rng: np.random.Generator) -> None:
        """Update `tables` with the job's episodes."""

    @abstractmethod
    def estimates(self) -> Floats:
        """`[runs, states]`: what each run believes the states are worth."""

    def alphas(self, episodes: Ints) -> Floats:
        return np.zeros(len(episodes))

    def epsilons(self, episodes: Ints) -> Floats:
        return np.full(len(episodes), AS_GIVEN)

    def start_distribution(self) -> Floats | None:
        """Where a model's episodes start, if not where the problem says."""
        return None

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        return {"iterations": 100}

    def setup(self, run: Setup) -> None:
        super().setup(run)
        if self.runs * self.states * self.actions > MAX_ENTRIES:
            raise UserError(
                f"{self.runs} runs of {self.states} states and {self.actions} actions are too many for tables. "
                "Lower algorithm.runs, or use dqn on the gym task."
            )
        self.world: World = Simulator.of(self.mdp, self.start_distribution()) if self.mdp else self._open_world()
        self._envs = self.world.envs if isinstance(self.world, EnvWorld) else None
        self.behavior_table = np.zeros((self.states, self.actions))
        self.tables, self.copied = {"steps": np.zeros((), np.int64)}, 0

    def _open_world(self) -> EnvWorld:
        return EnvWorld(self.task.open_envs(1, self.encode))

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()

    def blank_v(self) -> Floats:
        return np.tile(np.where(self.terminal, 0, self.initial_value), (self.runs, 1))

    def blank_q(self) -> Floats:
        return np.where(self.allowed, self.blank_v()[..., None], -np.inf).copy()

    def _job(self, episodes: Ints) -> Job:
        return Job(
            episodes=len(episodes),
            max_steps=self.task.horizon,
            gamma=float(self.task.gamma),
            alphas=self.alphas(episodes),
            epsilons=self.epsilons(episodes),
            behavior=self.behavior_table,
            probabilities=np.zeros(self.actions),
            row=np.zeros(self.actions),
            returns=np.zeros(self.runs),
            lengths=np.zeros(self.runs, np.int64),
        )

    def call(self, loop: Callable[..., None], *arguments: Any) -> None:
        """Run an inner loop in this run's world."""
        if self.mdp is None:
            loop(self.world, *arguments)
            return
        # The steps taken, the most that this call can take, and what copying the model into lists has cost.
        self.copied += len(self.mdp.outcomes.state) + self.runs * self.allowed.size
        work = self.tables["steps"] + self.runs * self.episodes * self.task.horizon + self.copied / COPIES_PER_STEP
        if work < WORTH_COMPILING:
            on_lists(loop, self.world, *arguments)
        else:
            compiled(loop)(self.world, *arguments)

    def iterate(self, iteration: int) -> Iteration:
        job = self._job(np.arange((iteration - 1) * self.episodes, iteration * self.episodes))
        self.learn(job, self.run.rng("episodes", iteration))
        if not all(table.max() < np.inf for table in self.tables.values()):  # -inf marks an action not offered
            raise ConvergenceError(f"The estimates diverged in iteration {iteration}: they are no longer finite.")
        self.tables["steps"] += job.lengths.sum()
        returns, length = job.returns / self.episodes, job.lengths.mean() / self.episodes
        metrics = {"reward": returns.mean(), "kl": None, "length": length, "steps": self.tables["steps"]}
        if self.runs > 1:
            metrics["reward_stderr"] = standard_error(returns)
        if length == job.max_steps and (self.mdp is None or self.mdp.can_end):
            text = f"Every episode was truncated after {job.max_steps} steps. task.max_episode_steps sets that cap."
            self.run.say(text, once="step cap")
        return Iteration(metrics | {"episodes": iteration * self.episodes} | self.diagnostics(job))

    def diagnostics(self, job: Job) -> Metrics:
        return {}

    def evaluate(self) -> Metrics:
        policy, estimates = self.result(), self.estimates()
        figures = exact_figures(self.mdp, policy) if self.mdp else self._sampled_figures(policy)
        if not np.isfinite(figures["reward"]):
            self.run.say("The greedy policy can go on for ever, so at gamma 1 it has no finite reward. Train longer.")
        figures["estimates"] = estimates.mean(0)
        if len(estimates) > 1:
            figures["estimates_stderr"] = standard_error(estimates)
        return {"reward": None, "values": figures["estimates"]} | figures

    def _sampled_figures(self, policy: Floats | Ints) -> Metrics:
        table = as_probabilities(policy, self.allowed, self.terminal)
        world, rng, space = self._open_world(), self.run.rng("evaluation"), np.zeros(self.actions)
        returns = np.zeros(self.task.eval_episodes)
        with closing(world.envs):
            for number in range(len(returns)):
                state, ended = world.start(rng), False
                while not ended:
                    state, reward, _, ended = world.step(state, choose(table[state], AS_GIVEN, space, rng), rng)
                    returns[number] += reward
        return {"reward": returns.mean(), "reward_std": returns.std()} | policy_figures(table, self.first_action)


class Predictor(Learner):
    """Estimates the values of a given policy. Its tables hold `v`."""

    policy: NameOrLocation = "random"
    """`random`, `optimal`, one that the problem names, a run's folder, `file.py:function` or a list."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        self.target = self.behavior_table = self.policy_option("policy")
        self.tables["v"] = self.blank_v()
        if self.mdp:
            expected_return(self.mdp, self.target)  # there is nothing to estimate if it diverges
        self.exact = Chain.of(self.mdp, self.target).values(self.mdp.gamma) if self.mdp else None

    def estimates(self) -> Floats:
        return np.asarray(self.tables["v"])

    def result(self) -> Floats:
        return self.target

    def diagnostics(self, job: Job) -> Metrics:
        if self.exact is None:
            return {}
        errors = (self.estimates() - self.exact)[:, ~self.terminal]
        return {"value_error": np.sqrt(np.square(errors).mean(1)).mean()}

    def merit(self, metrics: Metrics) -> None:
        """A higher estimate is not a better one."""

    def evaluate(self) -> Metrics:
        """The result of prediction is the estimate, so that is what `values` and, with a model, `reward` hold."""
        figures = super().evaluate()
        if self.mdp:
            figures |= {"exact_reward": figures["reward"], "exact_values": figures["values"]}
            figures |= {"reward": start_value(self.mdp, figures["estimates"]), "values": figures["estimates"]}
        return figures


class Controller(Learner):
    """Looks for the best policy. Each run's is greedy in its `preferences`."""

    saved_run: Annotated[Literal["median", "first"], Added(before="first")] = "median"
    """Whose policy is the result of several runs: `median` scores them all and takes the middle one, and `first`
    takes the first."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        self.scored: dict[bytes, Metrics] = {}

    def action_values(self) -> Floats:
        """`[runs, states, actions]`"""
        return np.asarray(self.tables["q"])

    def estimates(self) -> Floats:
        return np.asarray(pick(self.action_values(), self.preferences().argmax(-1)))

    def preferences(self) -> Floats:
        """`[runs, states, actions]`: what the actions are ranked by."""
        return self.action_values()

    def result(self) -> Ints:
        policies, chosen = self.preferences().argmax(-1), 0
        if len(policies) > 1 and self.saved_run == "median":
            # The mean would be infinite as soon as one policy walked in a circle, and no policy would have it.
            rewards = np.nan_to_num([self._scores(policy)["reward"] for policy in policies], nan=-np.inf)
            chosen = np.argsort(rewards, kind="stable")[(len(policies) - 1) // 2]
        return np.asarray(policies[chosen])

    def _scores(self, policy: Ints) -> Metrics:
        """A policy's `reward`, and with a model its `finishes`. Many runs share a policy, so they are remembered."""
        if (key := policy.tobytes()) not in self.scored:
            if self.mdp:
                reward = start_value(self.mdp, Chain.of(self.mdp, policy).values(self.mdp.gamma))
                self.scored[key] = {"reward": reward, "finishes": finish_probability(self.mdp, policy)}
            else:
                self.scored[key] = {"reward": self._sampled_figures(policy)["reward"]}
        return self.scored[key]

    def validation_metrics(self) -> Metrics:
        """Its scores are remembered apart, since they come from other random numbers than an evaluation's."""
        remembered, self.scored = self.scored, {}
        try:
            return self._scores(self.result())
        finally:
            self.scored = remembered

    def validation_cost(self) -> float:
        """Each run's policy is scored. An episode is counted as one step, which is the least that it takes."""
        work = STEPS_PER_SOLVE + self.task.evaluation_size() if self.mdp else self.task.eval_episodes
        return work / self.episodes

    def evaluate(self) -> Metrics:
        figures, policies = super().evaluate(), self.preferences().argmax(-1)
        if len(policies) == 1:
            return figures
        scores = [self._scores(policy) for policy in policies]
        rewards = np.array([score["reward"] for score in scores])
        endless = np.count_nonzero(~np.isfinite(rewards))
        note = f" In {endless} of them the greedy policy can go on for ever." if endless else ""
        self.run.say(f"The result is the {self.saved_run} of {len(scores)} runs.{note}")
        with np.errstate(invalid="ignore"):
            figures |= {f"{name}_mean": np.mean([score[name] for score in scores]) for name in scores[0]}
        return figures | {"reward_mean_stderr": standard_error(rewards), "reward_by_run": rewards}

    def diagnostics(self, job: Job) -> Metrics:
        return {} if job.epsilons[-1] == AS_GIVEN else {"epsilon": job.epsilons[-1]}


class EpsilonGreedy(Controller):
    epsilon: Probability = 0.1
    """ε: the chance of a random action."""
    final_epsilon: Probability | None = None
    """What ε falls towards. When unset, it stays constant."""
    epsilon_half_life: PositiveFloat = 1000.0
    """The episodes in which ε halves its distance to `final_epsilon`."""

    def epsilons(self, episodes: Ints) -> Floats:
        return annealed(self.epsilon, self.final_epsilon, self.epsilon_half_life, episodes)


class OffPolicy(EpsilonGreedy):
    behavior: NameOrLocation = None
    """A fixed policy to act by, in any form that prediction's `policy` takes. When unset, ε-greedy."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        if self.behavior is not None:
            self.behavior_table = self.policy_option("behavior")

    def epsilons(self, episodes: Ints) -> Floats:
        return super().epsilons(episodes) if self.behavior is None else np.full(len(episodes), AS_GIVEN)
