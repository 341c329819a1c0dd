"""What γ = 1 needs: a policy can loop for ever, so a greedy action is not always a good one."""

from typing import Any

import numpy as np

from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.chains import Chain
from alignrl_tabular.exact import ConvergenceError, require_finite
from alignrl_tabular.mdp import MDP

NO_WAY = -1


def resting_actions(mdp: MDP, candidates: Flags) -> Flags:
    """`[states, actions]`: the candidates after which every reward, this one too, can be kept at 0."""
    resting: Flags = candidates & (mdp.rewards == 0)
    while True:
        leaves = (mdp.transitions @ ~resting.any(1)).reshape(mdp.actions, mdp.states).T > 0
        if not (resting & leaves).any():
            return resting
        resting &= ~leaves


def ways_out(mdp: MDP, candidates: Flags, resting: Flags) -> Ints:
    """For each state, the first candidate action on a likely, short path to an end or a rest; else `NO_WAY`."""
    from scipy import sparse
    from scipy.sparse.csgraph import dijkstra

    # A graph of states, then candidate pairs, then the end. Its edges run backwards in time, and cost 1 / probability.
    pairs = np.flatnonzero(candidates.T)
    ending = sparse.csr_array(np.where(resting, 1, mdp.ending).T.reshape(1, -1)[:, pairs])
    states, end = mdp.states, mdp.states + len(pairs)
    moves = mdp.transitions[pairs].T.tocsr()
    weights = np.concatenate([moves.data, np.ones(len(pairs)), ending.data])
    targets = np.concatenate([states + moves.indices, pairs % states, states + ending.indices], dtype=np.int32)
    offsets = np.concatenate([moves.indptr, moves.nnz + 1 + np.arange(len(pairs)), [len(weights)]], dtype=np.int32)
    graph: Any = sparse.csr_array((np.reciprocal(weights, out=weights), targets, offsets), shape=(end + 1, end + 1))
    costs = np.full((mdp.actions, states), np.inf)
    costs.flat[pairs] = dijkstra(graph, indices=[end])[0, states:end]
    actions = np.where(np.isfinite(costs.min(0)), costs.argmin(0), NO_WAY)
    return np.where(resting.any(1), resting.argmax(1), actions)


def repaired_values(mdp: MDP, policy: Floats) -> Floats:
    """The values of a policy, once it is changed wherever it loses without bound, or loses where it could rest.

    Improvement from these values reaches the optimum. From others it can stall at a false fixed point.
    """
    values = Chain.of(mdp, policy).values(1.0)
    resting = resting_actions(mdp, mdp.allowed)
    poor = np.isnan(values) | np.isneginf(values) | (resting.any(1) & (values < 0))
    if poor.any():
        actions = ways_out(mdp, mdp.allowed, resting)
        for state in np.flatnonzero(poor & (actions == NO_WAY))[:1]:
            raise ConvergenceError(
                f"The value of {mdp.state_name(state)} diverges: no policy ends an episode from there. "
                "Set gamma below 1."
            )
        values = Chain.of(mdp, np.where(poor[:, None], np.eye(mdp.actions)[actions], policy)).values(1.0)
    return require_finite(mdp, values)
