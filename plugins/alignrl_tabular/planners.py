"""Dynamic programming as algorithms. An iteration is one sweep, or one improvement of the policy."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from alignrl import Component, Iteration, Metrics, Need, Preview, Problem, Setup, UserError
from alignrl_gym import NameOrLocation
from alignrl_tabular import planning
from alignrl_tabular.arrays import Floats, Ints
from alignrl_tabular.base import TabularAlgorithm
from alignrl_tabular.exact import start_value, state_values
from alignrl_tabular.greedy import greedy_policy
from alignrl_tabular.mdp import MDP
from alignrl_tabular.planning import Method, Plan
from alignrl_tabular.task import exact_figures


class Planner(TabularAlgorithm):
    """Repeats a method's step until it converges. `iterations` is a limit, and reaching it is an error."""

    needs = {Need.DYNAMICS}

    tolerance: PositiveFloat = planning.TOLERANCE
    """Sweeps stop once the values are known to within this; at γ = 1, once none moves by more."""

    @abstractmethod
    def begin(self, mdp: MDP) -> Method: ...

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        return {"iterations": planning.MAX_SWEEPS}

    def setup(self, run: Setup) -> None:
        super().setup(run)
        if self.mdp is None:
            raise UserError(f"The algorithm '{self.name}' runs on the mdp task.")
        self.model = self.mdp
        self.plan, self.step = self.begin(self.model)

    @property
    def plan(self) -> Plan:
        return Plan(**{name: array if array.ndim else array.item() for name, array in self.tables.items()})

    @plan.setter
    def plan(self, plan: Plan) -> None:
        self.tables = {name: np.asarray(field) for name, field in vars(plan).items() if field is not None}

    def iterate(self, iteration: int) -> Iteration:
        self.plan = plan = self.step(self.plan)
        metrics = {"reward": start_value(self.model, plan.values), "kl": None, "length": None, "steps": 0}
        return Iteration(metrics | {"change": plan.change}, done=plan.done)

    def preview(self, first: Iteration, preview: Preview) -> None:
        if self.plan.done:
            preview.show("Convergence", f"It converges in {self.plan.iterations:,} iterations.")
        elif self.plan.iterations >= self.run.settings.iterations:
            text = str(planning.not_converged(self.plan, "Raise iterations."))
            preview.add(Problem("not converged", text, ("iterations",), fatal=True))
        else:
            preview.show("Convergence", "It stops once it has converged, so the time below is only an upper bound.")

    def result(self) -> Floats | Ints:
        assert self.plan.policy is not None
        return self.plan.policy

    def export(self, folder: Path) -> None:
        if not self.plan.done:
            raise planning.not_converged(self.plan, "Go on with `alignrl resume DIR iterations=N`, for a larger N.")
        super().export(folder)

    def validation_metrics(self) -> Metrics:
        """Until a method has a policy, this scores the one that is greedy in its values."""
        plan = self.plan
        policy = greedy_policy(self.model, plan.values) if plan.policy is None else self.result()
        return exact_figures(self.model, policy)

    def merit(self, metrics: Metrics) -> None:
        """Only the plan that has converged is a result."""

    def evaluate(self) -> Metrics:
        """`values` are the policy's, by a linear solve, and `estimates` are what the method arrived at."""
        return exact_figures(self.model, self.result()) | {"estimates": self.plan.values}


class PolicyEvaluation(Planner):
    """Policy evaluation: the v with v(s) = Σ_a π(a|s) Σ p(s', r|s, a) [r + γ v(s')]."""

    name = "policy-evaluation"

    policy: NameOrLocation = "random"
    """`random`, `optimal`, one that the problem names, a run's folder, `file.py:function` or a list."""
    method: Literal["synchronous", "in-place", "solve"] = "synchronous"
    """Sweep from the last sweep's values, sweep using each new value at once, or solve the linear system."""

    def begin(self, mdp: MDP) -> Method:
        self.target = self.policy_option("policy")
        first, sweep = planning.evaluation_method(mdp, self.target, self.tolerance, in_place=self.method == "in-place")

        def solve(plan: Plan) -> Plan:
            return replace(plan, values=state_values(mdp, self.target), done=True, iterations=1)

        return first, solve if self.method == "solve" else sweep

    def validation_metrics(self) -> Metrics:
        return self.evaluate()

    def result(self) -> Floats:
        return self.target


class PolicyIteration(Planner):
    """Policy iteration: evaluate the policy, make it greedy in those values, and repeat until it stays the same."""

    name = "policy-iteration"

    policy: NameOrLocation = None
    """The first policy, in any form that policy evaluation takes. When unset, the random one."""
    sweeps: PositiveInt | None = None
    """Truncate each evaluation after at most this many sweeps; 1 is value iteration. When unset, solve exactly."""

    def begin(self, mdp: MDP) -> Method:
        first = None if self.policy is None else self.policy_option("policy")
        return planning.policy_iteration_method(mdp, first, self.sweeps, self.tolerance)


class ValueIteration(Planner):
    """Value iteration: v(s) ← max_a Σ p(s', r|s, a) [r + γ v(s')]."""

    name = "value-iteration"

    in_place: bool = False
    """Use each new value at once, and not only in the next sweep."""

    def begin(self, mdp: MDP) -> Method:
        return planning.value_iteration_method(mdp, self.tolerance, in_place=self.in_place)
