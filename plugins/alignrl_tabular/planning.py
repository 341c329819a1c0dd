"""Dynamic programming. Each method is a step from one `Plan` to the next, which `converge` or a run repeats."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from alignrl_tabular.arrays import Floats, Ints
from alignrl_tabular.chains import Chain, agree
from alignrl_tabular.compiling import compiled
from alignrl_tabular.exact import (
    ConvergenceError,
    as_probabilities,
    backup,
    chain_of,
    require_finite,
    state_values,
    uniform_policy,
)
from alignrl_tabular.greedy import TIE, greedy_policy, improved, largest_rounding
from alignrl_tabular.mdp import MDP
from alignrl_tabular.undiscounted import repaired_values

TOLERANCE = 1e-8
MAX_SWEEPS = 100_000
COARSEST = 0.1
"""A truncated evaluation goes on at least until its changes have shrunk to this share."""
DECIDING_SWEEPS = 10
"""Where states mix quickly, this many more sweeps decide a close call, for less than a linear solve costs."""


@dataclass(frozen=True)
class Plan:
    """Where a method stands."""

    values: Floats
    policy: Ints | None = None
    """An action for each state. Every finished plan has one, except that of policy evaluation."""
    change: float = np.inf
    """The most that the last step moved a value."""
    done: bool = False
    iterations: int = 0


def _range_of_changes(mdp: MDP, before: Floats, after: Floats) -> tuple[float, float]:
    """The least and the greatest. The end of the episode counts as a state whose value never changes."""
    changes = after - before
    low, high = float(changes.min()), float(changes.max())
    return (min(low, 0), max(high, 0)) if mdp.can_end else (low, high)


def _after_sweep(mdp: MDP, plan: Plan, values: Floats, tolerance: float, *, in_place: bool = False) -> Plan:
    """Decide whether a sweep has converged.

    After a synchronous sweep the answer lies between v + γ/(1-γ) · the least and the greatest change (Puterman,
    "Markov Decision Processes", 6.6.3). That interval shrinks far sooner than the change does, and its midpoint is
    the result. At γ = 1 there is no such bound, so the change itself must fall below the tolerance.
    """
    low, high = _range_of_changes(mdp, plan.values, values)
    change = max(high, -low)
    if not np.isfinite(change):
        require_finite(mdp, values)
    if in_place:
        low, high = -change, change
    reach = mdp.gamma / (1 - mdp.gamma) if mdp.gamma < 1 else 0
    # Values so large that rounding exceeds the tolerance could otherwise jitter for ever.
    done = (reach * (high - low) if mdp.gamma < 1 else change) <= tolerance
    done = done or change <= 4 * np.spacing(max(values.max(), -values.min()))
    if done:
        values = np.where(mdp.terminal, 0, values + reach * (high + low) / 2)
    return Plan(values, plan.policy, change, bool(done), plan.iterations + 1)


def _sweep_in_place(offsets: Ints, targets: Ints, weights: Floats, rewards: Floats, gamma: float, v: Floats) -> None:
    for state in range(len(v)):
        best = -np.inf
        for pair in range(state, len(rewards), len(v)):
            following = 0.0
            for entry in range(offsets[pair], offsets[pair + 1]):
                following += weights[entry] * v[targets[entry]]
            value = rewards[pair] + gamma * following
            best = value if value > best else best
        v[state] = best


def _sweep(mdp: MDP, chain: Chain | None, values: Floats, *, in_place: bool) -> Floats:
    """One backup of every state: under a policy's chain, or with none, under the best action."""
    if not in_place:
        return backup(mdp, values).max(1) if chain is None else chain.sweep(values, mdp.gamma)
    table, rewards = (chain.transitions, chain.rewards) if chain else (mdp.transitions, mdp.offered_rewards.T.ravel())
    values = values.copy()
    indices = (np.asarray(column, np.int32) for column in (table.indptr, table.indices))
    compiled(_sweep_in_place)(*indices, table.data, rewards, mdp.gamma, values)
    return values


Method = tuple[Plan, Callable[[Plan], Plan]]
"""The first plan, and the step."""


def evaluation_method(mdp: MDP, policy: ArrayLike, tolerance: float, *, in_place: bool) -> Method:
    chain = chain_of(mdp, policy)
    if mdp.gamma == 1:
        state_values(mdp, policy)  # sweeps would only find out at their limit that the values diverge

    def step(plan: Plan) -> Plan:
        return _after_sweep(mdp, plan, _sweep(mdp, chain, plan.values, in_place=in_place), tolerance, in_place=in_place)

    return Plan(np.zeros(mdp.states)), step


def value_iteration_method(mdp: MDP, tolerance: float, *, in_place: bool) -> Method:
    values = np.zeros(mdp.states)
    if mdp.gamma == 1:
        lower_bound = repaired_values(mdp, uniform_policy(mdp.allowed))
        if mdp.rewards.min() < 0 < mdp.rewards.max():  # from 0, sweeps could count a gain and put off its cost
            values = lower_bound

    def step(plan: Plan) -> Plan:
        swept = _sweep(mdp, None, plan.values, in_place=in_place)
        plan = _after_sweep(mdp, plan, swept, tolerance, in_place=in_place)
        if plan.done:
            return replace(plan, policy=_optimal_policy(mdp, swept, backup(mdp, swept), tolerance))
        _refuse_endless_gain(mdp, plan)
        return plan

    return Plan(values), step


def _optimal_policy(mdp: MDP, values: Floats, q: Floats, tolerance: float) -> Ints:
    """An optimal policy, from values that are only near the optimum and their backup `q`.

    Their greedy policy is not enough: a goal that is worth less than the tolerance from here may not show in them.
    An action is sure to be the best if it leads by more than the values' error. Policy iteration settles the rest.
    """
    for _ in range(DECIDING_SWEEPS if mdp.gamma < 1 else 0):
        best = q.max(1)
        low, high = _range_of_changes(mdp, values, best)
        error = mdp.gamma / (1 - mdp.gamma) * (high - low) + largest_rounding(best)
        if np.count_nonzero(q >= (best - error)[:, None]) == mdp.states:
            return np.asarray(q.argmax(1))
        values, q = best, backup(mdp, best)
    guess = greedy_policy(mdp, values, slack=tolerance if mdp.gamma == 1 else 0)
    policy = converge(policy_iteration_method(mdp, guess, None, tolerance), MAX_SWEEPS).policy
    assert policy is not None
    return policy


def _refuse_endless_gain(mdp: MDP, plan: Plan) -> None:
    """At γ = 1, look now and then for a loop that gains for ever."""
    if mdp.gamma == 1 and plan.iterations >= 64 and plan.iterations.bit_count() == 1:
        values = Chain.of(mdp, backup(mdp, plan.values).argmax(1)).values(1.0)
        require_finite(mdp, np.where(np.isposinf(values), values, 0))


def _noise(chain: Chain, values: Floats, gamma: float) -> float:
    """What to allow for the error of a chain's solved values: nothing if each is precise, however small it is."""
    can_cancel = chain.rewards.min() < 0 < chain.rewards.max()
    is_precise = not can_cancel and agree(chain.sweep(values, gamma), values, TIE / 10)
    return 0.0 if is_precise else largest_rounding(values)


def policy_iteration_method(mdp: MDP, policy: ArrayLike | None, sweeps: int | None, tolerance: float) -> Method:
    first = uniform_policy(mdp.allowed) if policy is None else as_probabilities(policy, mdp.allowed, mdp.terminal)

    def exact_step(plan: Plan) -> Plan:
        noise = _noise(Chain.of(mdp, first if plan.policy is None else plan.policy), plan.values, mdp.gamma)
        actions = greedy_policy(mdp, plan.values, keep=plan.policy, slack=noise)
        if plan.policy is not None and np.array_equal(actions, plan.policy):
            # Among equals, a kept action may lead nowhere, so the ties are broken afresh.
            return Plan(plan.values, greedy_policy(mdp, plan.values, slack=noise), 0.0, True, plan.iterations + 1)
        values = require_finite(mdp, Chain.of(mdp, actions).values(mdp.gamma))
        return Plan(values, actions, float(np.abs(values - plan.values).max()), False, plan.iterations + 1)

    def truncated_step(plan: Plan) -> Plan:
        assert sweeps is not None
        q = backup(mdp, plan.values)
        best = q.max(1)
        swept = _after_sweep(mdp, plan, best, tolerance)
        if swept.done:
            return replace(swept, policy=_optimal_policy(mdp, plan.values, q, tolerance))
        if plan.policy is None:
            actions, changed = q.argmax(1) if mdp.gamma < 1 else greedy_policy(mdp, plan.values), 1.0
        else:
            actions = improved(plan.policy, q, best - largest_rounding(best))
            changed = np.count_nonzero(actions != plan.policy) / mdp.states
        # Precision is wasted on a policy that is still changing in many states.
        low, high = _range_of_changes(mdp, plan.values, best)
        enough = (high - low) * min(changed, COARSEST)
        plan = replace(swept, policy=actions, values=_partly_evaluated(mdp, actions, best, sweeps - 1, enough))
        _refuse_endless_gain(mdp, plan)
        return plan

    if mdp.gamma == 1:
        values = repaired_values(mdp, first)
    elif sweeps is None:
        values = state_values(mdp, first)
    else:
        values = np.zeros(mdp.states)
        if policy is not None:
            values = _partly_evaluated(mdp, first, values, sweeps, 0)
    return Plan(values), exact_step if sweeps is None else truncated_step


def _partly_evaluated(mdp: MDP, policy: Floats | Ints, values: Floats, sweeps: int, enough: float) -> Floats:
    """At most this many sweeps: they stop once the spread of their changes is down to `enough`."""
    chain = Chain.of(mdp, policy)
    for _ in range(sweeps):
        previous, values = values, chain.sweep(values, mdp.gamma)
        low, high = _range_of_changes(mdp, previous, values)
        if high - low <= enough:
            break
    return values


def not_converged(plan: Plan, remedy: str) -> ConvergenceError:
    return ConvergenceError(
        f"The values have not converged after {plan.iterations} iterations: the last moved one by {plan.change:.3g}. "
        f"{remedy}"
    )


def converge(method: Method, max_iterations: int) -> Plan:
    plan, step = method
    while not plan.done:
        if plan.iterations >= max_iterations:
            raise not_converged(plan, "Raise max_iterations or the tolerance.")
        plan = step(plan)
    return plan


def iterative_evaluation(
    mdp: MDP,
    policy: ArrayLike,
    *,
    in_place: bool = False,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_SWEEPS,
) -> Plan:
    """v_π by repeating v ← r_π + γ P_π v."""
    return converge(evaluation_method(mdp, policy, tolerance, in_place=in_place), max_iterations)


def value_iteration(
    mdp: MDP, *, in_place: bool = False, tolerance: float = TOLERANCE, max_iterations: int = MAX_SWEEPS
) -> Plan:
    """v_* and an optimal policy, by repeating v(s) ← max_a r + γ Σ p v."""
    return converge(value_iteration_method(mdp, tolerance, in_place=in_place), max_iterations)


def policy_iteration(
    mdp: MDP,
    policy: ArrayLike | None = None,
    *,
    sweeps: int | None = None,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_SWEEPS,
) -> Plan:
    """v_* and an optimal policy, by evaluating and improving in turn: exactly, or with `sweeps` sweeps each time."""
    return converge(policy_iteration_method(mdp, policy, sweeps, tolerance), max_iterations)
