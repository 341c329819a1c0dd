"""From values to a policy. Far from every reward, discounting makes all actions look alike, so ties need care."""

import numpy as np

from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.chains import SMALLEST
from alignrl_tabular.exact import backup
from alignrl_tabular.mdp import MDP
from alignrl_tabular.undiscounted import NO_WAY, resting_actions, ways_out

TIE = 1e-12
"""Action values that differ by this share of their size count as equal."""


def greedy_policy(mdp: MDP, values: Floats, *, keep: Ints | None = None, slack: float = 0.0) -> Ints:
    """argmax_a r + γ Σ p v. Of actions within `slack` of the best, it takes the one in `keep`.

    With nothing to keep, it takes one that leads to the episode's end, or failing that to the best state.
    """
    q = backup(mdp, values)
    best = q.max(1)
    margin = slack + TIE * np.abs(best) + SMALLEST
    if keep is not None:
        return improved(keep, q, best - margin)
    tied = q >= (best - margin)[:, None]
    has_choice = tied.sum(1) > 1
    actions = np.where(has_choice, NO_WAY, q.argmax(1))

    def head_for(goals: Flags) -> None:
        if (undecided := actions == NO_WAY).any() and (mdp.can_end or goals.any()):
            actions[undecided] = ways_out(mdp, tied, goals)[undecided]

    if mdp.gamma == 1:
        head_for(resting_actions(mdp, tied & (np.abs(best) <= margin)[:, None]))
    else:
        head_for(np.zeros_like(tied))
        head_for(tied & (best + margin >= best.max())[:, None])
    return np.where(actions == NO_WAY, tied.argmax(1), actions)


def improved(policy: Ints, q: Floats, enough: Floats) -> Ints:
    """The policy, with the best action wherever its own is worth less than `enough`."""
    beaten = np.flatnonzero(q.T.ravel()[policy * len(q) + np.arange(len(q))] < enough)
    policy = policy.copy()
    policy[beaten] = q[beaten].argmax(1)
    return policy


def largest_rounding(values: Floats) -> float:
    """How much the rounding of the largest value may have moved any other."""
    return float(TIE * max(values.max(), -values.min()))
