"""Markov reward chains: what is left of an MDP once a policy is fixed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.mdp import MDP

DIRECT_LIMIT = 1000
KRYLOV_STEPS = 200
KRYLOV_STARTS = 5
"""BiCGSTAB breaks down where few states have a reward, and gets further when it starts again from there."""
RESIDUAL = 1e-13
NARROW = 500
"""A matrix with no wider a band than this is cheap to factorise."""
SMALLEST = float(np.finfo(np.float64).smallest_normal)
"""Below this, numbers lose their digits."""


@dataclass(frozen=True)
class Chain:
    transitions: Any
    """Sparse `[states, states]`. A row sums to 1 less the probability of ending."""
    rewards: Floats
    ending: Floats

    @classmethod
    def of(cls, mdp: MDP, policy: Floats | Ints) -> Chain:
        """`policy` is an action for each state, or `[states, actions]` probabilities."""
        from scipy import sparse

        rewards, ending = mdp.rewards.T.ravel(), mdp.ending.T.ravel()
        if policy.ndim == 1:
            pairs = np.asarray(policy * mdp.states + np.arange(mdp.states), np.int64)
            return cls(mdp.transitions[pairs], rewards[pairs], ending[pairs])
        state, action = np.nonzero(policy)
        weights: Any = sparse.csr_array(
            (policy[state, action], (state, action * mdp.states + state)), shape=(mdp.states, len(rewards))
        )
        return cls(weights @ mdp.transitions, weights @ rewards, weights @ ending)

    def sweep(self, values: Floats, gamma: float) -> Floats:
        """r + γ P v"""
        result: Floats = self.transitions @ (gamma * values)
        result += self.rewards
        return result

    def values(self, gamma: float) -> Floats:
        """The expected sum of discounted rewards. At γ = 1 it can be infinite, or NaN where it has no limit."""
        if gamma < 1:
            return solve(self.transitions, self.rewards, gamma)
        labels, endless = self.endless_classes()
        # Stopping at one state of each endless class makes the system regular. The value there is then the
        # reward of one round trip, whose sign is the sign of the class's divergence.
        anchors = np.unique(labels, return_index=True)[1]
        goes_on = np.ones(len(labels))
        goes_on[anchors[endless]] = 0
        values = solve(self.transitions.multiply(goes_on).tocsr(), self.rewards, 1.0)
        size = np.bincount(labels, np.abs(self.rewards))
        gain = np.where(np.abs(values[anchors]) > 1e-12 * size, values[anchors], 0)
        paying = endless & (size > 0)
        rises, falls = (self._reaches((paying & sign)[labels]) for sign in (gain >= 0, gain <= 0))
        return np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], values)

    def endless_classes(self) -> tuple[Ints, Flags]:
        """Each state's communicating class, and whether an episode that enters a class stays there for ever."""
        from scipy.sparse.csgraph import connected_components

        count, labels = connected_components(self.transitions, connection="strong")
        source, target = self.transitions.nonzero()
        endless = np.ones(count, bool)
        endless[labels[source[labels[source] != labels[target]]]] = False
        endless[labels[self.ending > 0]] = False
        return labels.astype(np.int64), endless

    def _reaches(self, targets: Flags) -> Flags:
        return reachable(self.transitions.T, targets)


def reachable(edges: Any, sources: Flags) -> Flags:
    """The nodes of a sparse graph that some path from a source leads to."""
    from scipy.sparse.csgraph import dijkstra

    if not sources.any():
        return sources
    found: Flags = np.isfinite(dijkstra(edges, indices=np.flatnonzero(sources), min_only=True, unweighted=True))
    return found


def agree(one: Floats, other: Floats, share: float) -> bool:
    """Whether every entry matches to within a share of its own size."""
    return bool((np.abs(one - other) <= share * np.abs(other) + SMALLEST).all())


def solve(matrix: Any, vector: Floats, gamma: float) -> Floats:
    """The x with x = vector + γ · matrix · x."""
    from scipy import sparse
    from scipy.sparse import linalg

    system = sparse.eye_array(len(vector), format="csr") - gamma * matrix
    branches = np.diff(matrix.indptr).max() > 1
    if len(vector) > DIRECT_LIMIT and branches:
        # A well-connected chain fills a factorisation in, and is just the kind on which Krylov methods are quick.
        guess = np.zeros(len(vector))
        for _ in range(KRYLOV_STARTS):
            guess, status = linalg.bicgstab(system, vector, guess, rtol=RESIDUAL, maxiter=KRYLOV_STEPS)
            if status >= 0:
                break
        swept = vector + gamma * (matrix @ guess)
        has_converged = np.abs(swept - guess).max() <= 100 * RESIDUAL * np.abs(guess).max() < np.inf
        # Its error swamps values that are tiny beside the largest, as at the far end of a corridor.
        if has_converged and (agree(swept, guess, 1e-9) or _bandwidth(system) > NARROW):
            return guess
    try:
        # The diagonal dominates, and pivoting on it keeps tiny values precise. Wider panels only cost memory.
        solution: Floats = linalg.splu(system.tocsc(), diag_pivot_thresh=0, panel_size=2).solve(vector)
    except RuntimeError:  # singular: an ending is so unlikely that it was rounded away
        return np.full(len(vector), np.nan)
    return np.where(np.abs(solution) < SMALLEST, 0, solution)


def _bandwidth(matrix: Any) -> int:
    """How far from the diagonal the entries lie, once the states are well ordered."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    place = np.argsort(reverse_cuthill_mckee(matrix))
    rows, columns = matrix.nonzero()
    return int(np.abs(place[rows] - place[columns]).max())
