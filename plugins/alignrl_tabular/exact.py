"""The exact quantities of a policy on a finite MDP.

A policy is an action for each state, or `[states, actions]` probabilities.
"""

import numpy as np
from numpy.typing import ArrayLike

from alignrl import UserError
from alignrl_tabular.arrays import Flags, Floats
from alignrl_tabular.chains import Chain, reachable, solve
from alignrl_tabular.mdp import MDP, ROUNDING


class ConvergenceError(UserError):
    """A value is infinite, or did not settle in the sweeps allowed."""


def uniform_policy(allowed: Flags) -> Floats:
    """Every allowed action with the same probability."""
    policy: Floats = allowed / allowed.sum(1, keepdims=True)
    return policy


def as_probabilities(policy: ArrayLike, allowed: Flags, terminal: Flags) -> Floats:
    """A checked `[states, actions]` table. What the policy says of terminal states is ignored."""
    states, actions = allowed.shape
    try:
        table = np.array(policy, dtype=np.float64)
    except TypeError, ValueError:
        raise UserError(f"A policy is a list of actions or of rows of probabilities, not {policy!r:.60}.") from None
    if table.shape == (states,):
        chosen, table = table, (table[:, None] == np.arange(actions)).astype(np.float64)
        for state in np.flatnonzero(~table.any(1) & ~terminal)[:1]:
            raise UserError(f"The policy takes action {chosen[state]:g} in state {state}, not 0 to {actions - 1}.")
    if table.shape != allowed.shape:
        raise UserError(f"The policy has shape {table.shape}. It must be ({states},) or ({states}, {actions}).")
    table[terminal] = allowed[terminal]
    totals = table.sum(1)
    for state in np.flatnonzero(~(np.abs(totals - 1) <= ROUNDING) | (table < 0).any(1))[:1]:
        raise UserError(f"The policy's probabilities in state {state} are {table[state]}: not a distribution.")
    for state, action in np.argwhere((table > 0) & ~allowed)[:1]:
        raise UserError(f"The policy takes action {action} in state {state}, which does not offer it.")
    return np.ascontiguousarray(table / totals[:, None])


def chain_of(mdp: MDP, policy: ArrayLike) -> Chain:
    return Chain.of(mdp, as_probabilities(policy, mdp.allowed, mdp.terminal))


def require_finite(mdp: MDP, values: Floats) -> Floats:
    for state in np.flatnonzero(~np.isfinite(values))[:1]:
        cause = "an episode can go on collecting rewards for ever. Set gamma below 1"
        raise ConvergenceError(
            f"The value of {mdp.state_name(state)} diverges: {cause if mdp.gamma == 1 else 'it overflows'}."
        )
    return values


def state_values(mdp: MDP, policy: ArrayLike) -> Floats:
    """v_π, by solving the Bellman equation v = r_π + γ P_π v. Raises `ConvergenceError` if it is infinite."""
    return require_finite(mdp, chain_of(mdp, policy).values(mdp.gamma))


def backup(mdp: MDP, values: Floats) -> Floats:
    """`[states, actions]`: r(s, a) + γ Σ p(s'|s, a) v(s'). It is -inf where a state does not offer the action."""
    result: Floats = (mdp.transitions @ (mdp.gamma * values)).reshape(mdp.actions, mdp.states).T
    result += mdp.offered_rewards
    return result


def action_values(mdp: MDP, policy: ArrayLike) -> Floats:
    """q_π as `[states, actions]`. It is -inf where a state does not offer the action."""
    return backup(mdp, state_values(mdp, policy))


def advantages(mdp: MDP, policy: ArrayLike) -> Floats:
    """q_π - v_π as `[states, actions]`. It is 0 where a state does not offer the action, so it can be averaged."""
    values = state_values(mdp, policy)
    return np.where(mdp.allowed, backup(mdp, values) - values[:, None], 0)


def occupancy(mdp: MDP, policy: ArrayLike) -> Floats:
    """ρ_π(s) = Σ_t γ^t Pr(s_t = s): the discounted count of the steps taken from each state. It is not normalised."""
    chain = chain_of(mdp, policy)
    visited = reachable(chain.transitions, mdp.start > 0)
    if mdp.gamma == 1:
        labels, endless = chain.endless_classes()
        for state in np.flatnonzero(visited & endless[labels])[:1]:
            raise ConvergenceError(f"The policy returns to {mdp.state_name(state)} for ever. Set gamma below 1.")
    return solve(chain.transitions.multiply(visited[:, None]).T.tocsr(), mdp.start, mdp.gamma)


def start_value(mdp: MDP, values: Floats) -> float:
    """The mean over start states. An infinite value elsewhere does not count."""
    starts = mdp.start > 0
    with np.errstate(invalid="ignore"):
        return float(mdp.start[starts] @ values[starts])


def expected_return(mdp: MDP, policy: ArrayLike) -> float:
    """J(π): the expected discounted return of an episode."""
    values = np.where(mdp.start > 0, chain_of(mdp, policy).values(mdp.gamma), 0)
    return start_value(mdp, require_finite(mdp, values))


def finish_probability(mdp: MDP, policy: ArrayLike) -> float:
    """The probability that an episode ever ends."""
    if not mdp.can_end:
        return 0.0
    chain = chain_of(mdp, policy)
    if reachable(chain.transitions.T, chain.ending > 0)[reachable(chain.transitions, mdp.start > 0)].all():
        return 1.0  # an end stays within reach wherever an episode goes
    return round(start_value(mdp, Chain(chain.transitions, chain.ending, chain.ending).values(1.0)), 12)
