"""Drawing actions and outcomes. These functions run both as Python and inside compiled loops."""

from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from alignrl import UserError
from alignrl_gym import Envs
from alignrl_tabular.arrays import Flags, Floats, Ints
from alignrl_tabular.mdp import MDP

Transition = tuple[int, float, bool, bool]
"""The next state, the reward, whether the episode terminated, and whether it ended for any reason."""

# numba would compile a function afresh for each literal that it is called with, so these are numpy's.
SHARE_TIES, FIRST_BEST = np.True_, np.False_
AS_GIVEN = -1.0
"""In place of an ε: the table holds a policy's probabilities, and not action values."""


class World(Protocol):
    """Where episodes are played."""

    def start(self, rng: Generator) -> int: ...

    def step(self, state: int, action: int, rng: Generator) -> Transition: ...


def _locate(running_sums: Floats, low: int, high: int, rng: Generator) -> int:
    """Draw an entry from `low` up to `high`. Entry i has the weight `running_sums[i + 1] - running_sums[i]`."""
    if high - low > 1:
        point = running_sums[low] + rng.random() * (running_sums[high] - running_sums[low])
        while high - low > 1:
            middle = (low + high) // 2
            if running_sums[middle] <= point:
                low = middle
            else:
                high = middle
    return low


class Simulator(NamedTuple):
    """An MDP's arrays, as a world that compiled loops can step through."""

    offsets: Ints
    running_sums: Floats
    next_state: Ints
    reward: Floats
    terminated: Flags
    start_sums: Floats

    @classmethod
    def of(cls, mdp: MDP, start: Floats | None = None) -> Simulator:
        outcomes, start_sums = mdp.outcomes, np.append(0, (mdp.start if start is None else start).cumsum())
        return cls(mdp.offsets, mdp.running_sums, outcomes.next_state, outcomes.reward, outcomes.terminated, start_sums)

    def start(self, rng: Generator) -> int:
        return _locate(self.start_sums, 0, len(self.start_sums) - 1, rng)

    def step(self, state: int, action: int, rng: Generator) -> Transition:
        pair = action * (len(self.start_sums) - 1) + state
        outcome = _locate(self.running_sums, self.offsets[pair], self.offsets[pair + 1], rng)
        return self.next_state[outcome], self.reward[outcome], self.terminated[outcome], self.terminated[outcome]


class EnvWorld:
    """An environment with no model, as a world. Of a vector env, only the first copy counts."""

    def __init__(self, envs: Envs) -> None:
        self.envs, self.active = envs, [index == 0 for index in range(envs.count)]

    def start(self, rng: Generator) -> int:
        self.envs.episodes.clear()
        self.envs.reset(int(rng.integers(2**63)))
        return int(self.envs.observations[0])

    def step(self, state: int, action: int, rng: Generator) -> Transition:
        steps = self.envs.step(np.full(self.envs.count, action), self.active)
        return int(steps.next_observations[0]), steps.rewards[0], bool(steps.terminated[0]), bool(steps.ended[0])


class MDPEnv(gym.Env[Any, int]):
    """An MDP as a Gymnasium environment."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp, self.simulator = mdp, Simulator.of(mdp)
        self.observation_space = mdp.observation_space
        self.action_space: Any = gym.spaces.Discrete(mdp.actions, start=mdp.first_action)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.simulator.start(self.np_random)
        return self.mdp.observations[self.state], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        index = action - self.mdp.first_action
        if not (0 <= index < self.mdp.actions and self.mdp.allowed[self.state, index]):
            raise UserError(f"Action {action} is not offered in {self.mdp.state_name(self.state)}.")
        self.state, reward, terminated, _ = self.simulator.step(self.state, index, self.np_random)
        return self.mdp.observations[self.state], float(reward), bool(terminated), False, {}


def start(world: World, rng: Generator) -> int:
    return world.start(rng)


def step(world: World, state: int, action: int, rng: Generator) -> Transition:
    return world.step(state, action, rng)


def fill_policy(row: Floats, epsilon: float, share_ties: np.bool_, out: Floats) -> None:
    """Write the ε-greedy probabilities for a row of action values, where -inf marks an action that is not offered.

    The greedy share goes to the first best action, or with `share_ties` to all of them alike.
    """
    if epsilon == AS_GIVEN:
        for action in range(len(row)):
            out[action] = row[action]
        return
    best, first, ties, offered = -np.inf, 0, 0, 0
    for action in range(len(row)):
        offered += row[action] != -np.inf
        if row[action] > best:
            best, first, ties = row[action], action, 1
        elif row[action] == best and share_ties:
            ties += 1
    exploring, greedy = epsilon / (offered or 1), (1 - epsilon) / (ties or 1)
    for action in range(len(row)):
        out[action] = 0.0 if row[action] == -np.inf else exploring
        if action == first or (share_ties and row[action] == best):
            out[action] += greedy


def choose(row: Floats, epsilon: float, probabilities: Floats, rng: Generator) -> int:
    """Draw an ε-greedy action, with ties broken at random, and leave each action's chance in `probabilities`."""
    fill_policy(row, epsilon, SHARE_TIES, probabilities)
    point, chosen = rng.random(), 0
    for action in range(len(row)):
        if probabilities[action] > 0:
            chosen = action
            point -= probabilities[action]
            if point < 0:
                break
    return chosen
