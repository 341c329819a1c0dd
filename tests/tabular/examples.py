"""Small MDPs and environments with known behaviour."""

import gymnasium as gym
import numpy as np
import pytest

from alignrl_tabular import MDP, policy_iteration, value_iteration

SOLVERS = {
    "value iteration": value_iteration,
    "in place": lambda mdp, **options: value_iteration(mdp, in_place=True, **options),
    "policy iteration": policy_iteration,
    "truncated": lambda mdp, **options: policy_iteration(mdp, sweeps=3, **options),
}
every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def random_mdp(seed, gamma, *, states=5, actions=3):
    """Sparse, with rewards of both signs and per-state action sets. At γ = 1 every action may end the episode."""
    rng = np.random.default_rng(seed)
    outcomes = []
    for state in range(states):
        for action in rng.choice(actions, rng.integers(1, actions + 1), replace=False):
            ends = gamma == 1 or (seed % 2 and rng.random() < 0.3)
            chances = rng.dirichlet([3, 3, 3])
            for index, chance in enumerate(chances):
                outcomes.append((state, action, chance, rng.integers(states), rng.normal(), ends and index == 0))
    return MDP.from_outcomes(outcomes, states=states, actions=actions, gamma=gamma, start=rng.dirichlet([1] * states))


def random_policy(mdp, seed):
    weights = (0.1 + np.random.default_rng(seed).random(mdp.allowed.shape)) * mdp.allowed
    return weights / weights.sum(1, keepdims=True)


def dense_values(mdp, policy):
    """v_π from the list of outcomes, by a dense solve that shares no code with the plugin."""
    matrix, rewards = np.eye(mdp.states), np.zeros(mdp.states)
    for state, action, chance, following, reward, ends in zip(*mdp.outcomes, strict=True):
        rewards[state] += policy[state, action] * chance * reward
        matrix[state, following] -= mdp.gamma * policy[state, action] * chance * (not ends)
    return np.linalg.solve(matrix, rewards)


class Script(gym.Env):
    """Replays `(observation, reward, terminated, truncated)` steps from the observation 0, whatever the action."""

    observation_space = gym.spaces.Discrete(4)
    action_space = gym.spaces.Discrete(1)

    def __init__(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = iter(self.steps)
        return 0, {}

    def step(self, action):
        return *next(self.remaining), {}


class Match(gym.Env):
    """Shows one observation of a space, and pays 1 for the action that `answer` gives for it."""

    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, space, answer):
        self.observation_space, self.answer = space, answer

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float(action == self.answer(self.shown)), True, False, {}
