"""A finite Markov decision process, held sparsely."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete, Space
from numpy.typing import ArrayLike

from alignrl import UserError
from alignrl_gym import StateIds
from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.spaces import every_observation

ROUNDING = 1e-6
"""How far from 1 probabilities may sum. Tables in single precision need this much."""


class Outcomes(NamedTuple):
    """p(s', r | s, a) as columns, with an entry for each thing that can happen."""

    state: Ints
    action: Ints
    probability: Floats
    next_state: Ints
    reward: Floats
    terminated: Flags


@dataclass(frozen=True)
class Grid:
    """How to draw the states as a map."""

    rows: list[list[int | None]]
    """The state in each cell, from the top left. None is a wall or a gap."""
    actions: list[str]
    """A short label for each action."""
    marks: dict[int, str] = field(default_factory=dict)
    """A letter for some states, such as S for the start."""

    @classmethod
    def full(cls, height: int, width: int, actions: list[str], marks: dict[int, str] | None = None) -> Grid:
        """A state in every cell, numbered row by row."""
        return cls([list(range(row * width, (row + 1) * width)) for row in range(height)], actions, marks or {})


class MDP:
    """p(s', r | s, a), a start distribution and a discount. States and actions are numbered from 0.

    A state offers the actions that have outcomes. One that offers none is terminal: arriving there ends the
    episode. So that every policy is a distribution, it is given action 0, which ends with no reward.
    """

    outcomes: Outcomes
    """Sorted by pair, where the pair (s, a) is number `a * states + s`."""
    offsets: Ints
    """A pair's outcomes run from `offsets[pair]` to `offsets[pair + 1]`."""
    transitions: Any
    """Sparse `[pairs, states]`: the probability of each next state, leaving out the outcomes that terminate."""
    rewards: Floats
    """`[states, actions]`: the expected reward."""
    ending: Floats
    """`[states, actions]`: the probability that the episode ends."""
    allowed: Flags
    """`[states, actions]`"""
    terminal: Flags
    """`[states]`"""
    start: Floats
    """`[states]`"""

    def __init__(
        self,
        outcomes: Outcomes,
        states: int,
        actions: int,
        *,
        gamma: float,
        start: ArrayLike | None = None,
        max_steps: int | None = None,
        grid: Grid | None = None,
        observation_space: Space[Any] | None = None,
        first_action: int = 0,
        policies: Mapping[str, Any] | None = None,
    ) -> None:
        """`start` is a state or a distribution; by default, any state that is not terminal.

        `max_steps` cuts sampled episodes short, and does not affect exact values. `observation_space` and
        `first_action` say what the user calls the states and actions. `policies` names some for the `policy` option.
        """
        if not 0 <= gamma <= 1:
            raise UserError(f"gamma must be between 0 and 1, not {gamma}.")
        self.states, self.actions, self.gamma = states, actions, float(gamma)
        self.max_steps, self.grid, self.first_action = max_steps, grid, first_action
        self.observation_space = Discrete(states) if observation_space is None else observation_space
        self.policies = dict(policies or {})
        if StateIds(self.observation_space).size != states:
            raise UserError(f"The observation space {self.observation_space} does not have the MDP's {states} states.")
        self._sort(Outcomes._make(map(np.asarray, outcomes)))
        self._tabulate()
        self.start = self._start_distribution(start)

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[tuple[int, int, float, int, float, bool]], **options: Any) -> MDP:
        """From tuples of state, action, probability, next state, reward and terminated. Repeats add up."""
        columns = Outcomes(*np.array(list(outcomes), dtype=np.float64).reshape(-1, 6).T)
        if not len(columns.state):
            raise UserError("An MDP needs at least one outcome.")
        options.setdefault("states", int(max(columns.state.max(), columns.next_state.max())) + 1)
        options.setdefault("actions", int(columns.action.max()) + 1)
        return cls(columns, **options)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: ArrayLike,
        *,
        terminal: ArrayLike = (),
        allowed: ArrayLike | None = None,
        **options: Any,
    ) -> MDP:
        """`transitions` is `[states, actions, states]`, or sparse with the row `state * actions + action`.

        `rewards` is `[states, actions]` or `[states, actions, states]`, `allowed` is boolean `[states, actions]`,
        and `terminal` lists states. The other options are the constructor's.
        """
        from scipy import sparse

        rewards = np.asarray(rewards, dtype=np.float64)
        states, actions = (*rewards.shape, 0, 0)[:2]
        full = (states, actions, states)
        shape = np.shape(transitions)
        if rewards.shape not in (full, full[:2]) or shape not in (full, (states * actions, states)):
            raise UserError(
                f"transitions has shape {shape} and rewards {rewards.shape}. They must be [states, actions, states] "
                "and [states, actions]."
            )
        offered = np.ones((states, actions), bool) if allowed is None else np.array(allowed, bool)
        if offered.shape != full[:2]:
            raise UserError(f"allowed has shape {offered.shape}. It must be [states, actions], here {full[:2]}.")
        try:
            offered[np.asarray(terminal) if np.size(terminal) else []] = False
        except IndexError:
            raise UserError(f"terminal must list states from 0 to {states - 1}, not {terminal!r:.60}.") from None

        table = sparse.coo_array(np.reshape(transitions, (-1, states)) if len(shape) == 3 else transitions)
        # An entry of probability 0 for each empty row, so that it is reported instead of passing as not offered.
        empty = np.flatnonzero(np.bincount(table.row, minlength=offered.size) == 0)
        row, next_state, probability = (
            np.concatenate([column, filler])
            for column, filler in zip((table.row, table.col, table.data), (empty, 0 * empty, 0 * empty), strict=True)
        )
        state, action = np.divmod(row, actions)
        reward = rewards[(state, action, next_state)[: rewards.ndim]]
        columns = (state, action, probability, next_state, reward, np.zeros(len(row), bool))
        kept = offered.ravel()[row]
        return cls(Outcomes(*(column[kept] for column in columns)), states, actions, **options)

    def __repr__(self) -> str:
        return f"MDP({self.states} states, {self.actions} actions, gamma={self.gamma})"

    @cached_property
    def observations(self) -> list[Any]:
        """What the user calls each state."""
        return every_observation(self.observation_space)

    @cached_property
    def running_sums(self) -> Floats:
        """0, then the cumulative probabilities of all the outcomes, for sampling."""
        return np.append(0, self.outcomes.probability.cumsum())

    def state_name(self, state: int) -> str:
        return f"state {self.observations[state]}"

    def _pair_name(self, pair: int) -> str:
        action, state = divmod(int(pair), self.states)
        return f"{self.state_name(state)}, action {action + self.first_action}"

    def _pairs(self, outcomes: Outcomes) -> Ints:
        return outcomes.action.astype(np.int64, copy=False) * self.states + outcomes.state.astype(np.int64, copy=False)

    def _checked_probabilities(self, given: Outcomes) -> Floats:
        """Check every column, and return the probabilities scaled to sum to 1."""
        for name, limit in (("state", self.states), ("action", self.actions), ("next_state", self.states)):
            column = getattr(given, name)
            for wrong in column[(column < 0) | (column >= limit) | (column != column.round())][:1]:
                raise UserError(f"An outcome has the {name.replace('_', ' ')} {wrong:g}, not one of 0 to {limit - 1}.")
        pair, probability = self._pairs(given), np.asarray(given.probability, np.float64)
        for wrong in pair[~(probability >= 0)][:1]:
            raise UserError(f"A probability for {self._pair_name(wrong)} is negative or NaN.")
        for wrong in pair[(probability > 0) & ~np.isfinite(np.asarray(given.reward, np.float64))][:1]:
            raise UserError(f"A reward for {self._pair_name(wrong)} is not finite.")
        total = np.bincount(pair, probability)
        for wrong in pair[(np.abs(total - 1) > ROUNDING)[pair]][:1]:
            raise UserError(f"The probabilities for {self._pair_name(wrong)} sum to {total[wrong]:.7g}, not 1.")
        return probability / total[pair]

    def _sort(self, given: Outcomes) -> None:
        """Set `outcomes` and `terminal`. A large model has no room for spare copies, so it goes column by column."""
        given = given._replace(probability=self._checked_probabilities(given))
        self.terminal = np.bincount(given.state.astype(np.int64, copy=False), minlength=self.states) == 0
        ends = np.flatnonzero(self.terminal)
        order = np.argsort(np.append(self._pairs(given), ends), kind="stable")
        order = order[np.append(given.probability > 0, np.ones(len(ends), bool))[order]]
        stops = np.broadcast_arrays(ends, np.int64(0), 1.0, ends, 0.0, True)
        self.outcomes = Outcomes._make(
            np.concatenate([column, stop], dtype=stop.dtype, casting="unsafe")[order]
            for column, stop in zip(given, stops, strict=True)
        )
        self.outcomes.terminated[self.terminal[self.outcomes.next_state]] = True

    def _tabulate(self) -> None:
        from scipy import sparse

        outcomes, pair, pairs = self.outcomes, self._pairs(self.outcomes), self.states * self.actions

        def table(weights: Floats | None) -> Any:
            return np.bincount(pair, weights, pairs).reshape(self.actions, self.states).T

        counts = table(None)
        self.offsets = np.concatenate([[0], counts.T.cumsum()])
        self.allowed = counts > 0
        self.rewards = table(outcomes.probability * outcomes.reward)
        self.ending = table(outcomes.probability * outcomes.terminated)
        goes_on = ~outcomes.terminated
        places = (pair[goes_on].astype(np.int32), outcomes.next_state[goes_on].astype(np.int32))
        self.transitions = sparse.csr_array((outcomes.probability[goes_on], places), shape=(pairs, self.states))
        self.can_end = bool(outcomes.terminated.any())
        self.offered_rewards: Floats = np.where(self.allowed, self.rewards, -np.inf)
        """`rewards`, with -inf for the actions that are not allowed."""

    def _start_distribution(self, start: ArrayLike | None) -> Floats:
        if self.terminal.all():
            raise UserError("Every state of the MDP is terminal.")
        if start is None:
            start = ~self.terminal / np.sum(~self.terminal)
        weights = np.asarray(np.arange(self.states) == start if np.ndim(start) == 0 else start, dtype=np.float64)
        if weights.shape != (self.states,) or (weights < 0).any() or not abs(weights.sum() - 1) <= ROUNDING:
            raise UserError(
                f"start must be a state from 0 to {self.states - 1}, or {self.states} probabilities that sum to 1."
            )
        normalised: Floats = weights / weights.sum()
        return normalised
