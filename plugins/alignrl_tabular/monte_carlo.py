"""Monte Carlo methods as algorithms. Chapter 5 of Sutton and Barto."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from alignrl import Metrics, Options, Setup, UserError
from alignrl_gym import NameOrLocation
from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.job import Job
from alignrl_tabular.learner import Controller, EpsilonGreedy, Learner, OffPolicy, Predictor, standard_error
from alignrl_tabular.mc_loops import Episode, Variant, monte_carlo

MAX_RECORDED_STEPS = 10**8
UNTRIED = np.finfo(np.float64).min


class ImportanceSampling(Options):
    sampling: Literal["weighted", "ordinary"] = "weighted"
    """Divide the weighted returns by the sum of their ratios, or by their count, which is unbiased but noisier."""


class MonteCarlo(Learner):
    """Averages the returns that follow each visit. An episode that is cut short ends with the current estimate."""

    exploring_starts: ClassVar[bool] = False

    visits: Literal["first", "every"] = "first"
    """Count the return after only the first visit in an episode, or after every one."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        if self.task.horizon > MAX_RECORDED_STEPS:
            raise UserError(
                f"Monte Carlo records whole episodes, so task.max_episode_steps can be at most {MAX_RECORDED_STEPS:,}."
            )
        v, q = self.blank_v(), self.blank_q()
        self.tables |= {"v": v, "v_weights": np.zeros_like(v), "q": q, "q_weights": np.zeros_like(q)}

    def learn(self, job: Job, rng: np.random.Generator) -> None:
        variant = Variant(
            self.preferences() if isinstance(self, Controller) else np.asarray(self.result(), np.float64)[None],
            control=isinstance(self, Controller),
            off_policy=isinstance(self, ImportanceSampling),
            weighted=self.options().get("sampling") != "ordinary",
            every_visit=self.visits == "every",
            exploring_starts=self.exploring_starts,
        )
        tables = (self.tables[name] for name in ("v", "v_weights", "q", "q_weights"))
        self.call(monte_carlo, job, rng, variant, Episode.blank(job.max_steps, self.states, self.actions), *tables)


class MCPrediction(Predictor, MonteCarlo):
    """Monte Carlo prediction: V(s) and Q(s, a) are the means of the returns that followed them."""

    name = "mc-prediction"

    def evaluate(self) -> Metrics:
        """`q` is null for an action that no run counted a return for. Its mean is over the runs that did."""
        q = np.ma.masked_where(self.tables["q_weights"] == 0, self.tables["q"])
        figures = {"q": q.mean(0)} | ({"q_stderr": standard_error(q)} if len(q) > 1 else {})
        return super().evaluate() | {name: figure.filled(np.nan) for name, figure in figures.items()}


class OffPolicyMCPrediction(ImportanceSampling, MCPrediction):
    """Off-policy Monte Carlo prediction: returns of the behaviour b, weighted by Π π(a|s) / b(a|s)."""

    name = "off-policy-mc-prediction"

    behavior: NameOrLocation = "random"
    """The policy that acts, in any form that `policy` takes. It must take every action that `policy` does."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        self.behavior_table = self.policy_option("behavior")
        _require_coverage(self, self.target > 0, "algorithm.policy does")


def _require_coverage(learner: Learner, wanted: Flags, why: str) -> None:
    for state, action in np.argwhere(wanted & (learner.behavior_table == 0))[:1]:
        raise UserError(
            f"algorithm.behavior never takes action {action + learner.first_action} in state {state}, but {why}. "
            "Importance sampling cannot make up for that."
        )


class OnPolicyControl(Controller, MonteCarlo):
    adjustable = {"alpha"}

    alpha: Annotated[float, Field(gt=0, le=1)] | None = None
    """A constant step size, which forgets the returns of earlier policies. When unset, all returns count alike."""

    def alphas(self, episodes: Ints) -> Floats:
        return np.full(len(episodes), self.alpha or 0.0)


class MCExploringStarts(OnPolicyControl):
    """Monte Carlo control with exploring starts: begin with a random state and action, then act greedily.

    An environment with no model chooses its own first state.
    """

    name = "mc-exploring-starts"
    exploring_starts = True

    def start_distribution(self) -> Floats:
        return np.asarray(~self.terminal / np.sum(~self.terminal))

    def epsilons(self, episodes: Ints) -> Floats:
        return np.zeros(len(episodes))


class MCControl(EpsilonGreedy, OnPolicyControl):
    """On-policy Monte Carlo control: act ε-greedily in Q, and average the returns into Q."""

    name = "mc-control"


class OffPolicyMCControl(ImportanceSampling, OffPolicy, MonteCarlo):
    """Off-policy Monte Carlo control: learn the greedy policy's Q from the episodes of an exploring behaviour."""

    name = "off-policy-mc-control"

    def setup(self, run: Setup) -> None:
        super().setup(run)
        if self.behavior is not None:
            _require_coverage(self, self.allowed, "the greedy policy may")

    def preferences(self) -> Floats:
        """An action with no return yet comes last. A return counts only if the greedy policy could have finished the
        episode, so an untried action that looked best, and led in a circle, would stop all learning."""
        return np.where((self.tables["q_weights"] == 0) & self.allowed, UNTRIED, self.tables["q"]).copy()
