"""The Monte Carlo update, which covers prediction and control, on and off the policy."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from alignrl_tabular.arrays import Floats, Ints
from alignrl_tabular.job import Job
from alignrl_tabular.rows import expectation
from alignrl_tabular.sampling import AS_GIVEN, FIRST_BEST, World, choose, fill_policy, start, step


class Variant(NamedTuple):
    """Which Monte Carlo method to run."""

    target: Floats
    """Prediction: `[1, states, actions]`, the policy's probabilities. Control: `[runs, states, actions]`, what the
    policy is greedy in. The loop writes each new estimate there."""
    control: bool
    off_policy: bool
    weighted: bool
    every_visit: bool
    exploring_starts: bool


class Episode(NamedTuple):
    """Working space for one episode."""

    states: Ints
    actions: Ints
    rewards: Floats
    chances: Floats
    """b(a|s) of each action taken."""
    first_visits: Ints
    """`[states, actions + 1]`: the step of each pair's first visit, and in the last column each state's."""

    @classmethod
    def blank(cls, max_steps: int, states: int, actions: int) -> Episode:
        visited, taken = np.zeros((2, max_steps + 1), np.int64)
        rewards, chances = np.zeros((2, max_steps))
        return cls(visited, taken, rewards, chances, np.zeros((states, actions + 1), np.int64))


def play(
    world: World, job: Job, table: Floats, epsilon: float, first_epsilon: float, episode: Episode, rng: Generator
) -> tuple[int, bool]:
    """Record an episode, with the state after its last step. Returns its length and whether it terminated."""
    episode.states[0], length, terminated = start(world, rng), 0, False
    for t in range(job.max_steps):
        state = episode.states[t]
        action = choose(table[state], epsilon if t else first_epsilon, job.probabilities, rng)
        episode.actions[t], episode.chances[t], length = action, job.probabilities[action], t + 1
        episode.states[t + 1], episode.rewards[t], terminated, ended = step(world, state, action, rng)
        if ended:
            break
    return length, terminated


def _average(means: Floats, totals: Floats, at: int, value: float, ratio: float, weighted: bool, alpha: float) -> None:
    """One more return, with its importance ratio, in a running mean (Sutton and Barto, 5.5 to 5.8)."""
    weight, sample = (ratio, value) if weighted else (1.0, ratio * value)
    if weight > 0:
        totals[at] += weight
        means[at] += (alpha if alpha > 0 else weight / totals[at]) * (sample - means[at])


def monte_carlo(
    world: World,
    job: Job,
    rng: Generator,
    variant: Variant,
    episode: Episode,
    all_v: Floats,
    all_v_weights: Floats,
    all_q: Floats,
    all_q_weights: Floats,
) -> None:
    """Play each episode, then walk it backwards, with G ← r + γ G and W ← W π(a|s) / b(a|s)."""
    whole_state = len(job.row)
    for run in range(len(all_q)):
        v, v_weights, q, q_weights = all_v[run], all_v_weights[run], all_q[run], all_q_weights[run]
        policy = variant.target[run if variant.control else 0]
        for number in range(job.episodes):
            alpha, epsilon = job.alphas[number], job.epsilons[number]
            target_epsilon = 0.0 if variant.control and variant.off_policy else epsilon
            table, first_epsilon = job.behavior if epsilon == AS_GIVEN else policy, epsilon
            if variant.exploring_starts:
                first_epsilon = 1.0
            length, terminated = play(world, job, table, epsilon, first_epsilon, episode, rng)
            job.lengths[run] += length
            for t in range(length - 1, -1, -1):
                episode.first_visits[episode.states[t]][episode.actions[t]] = t
                episode.first_visits[episode.states[t]][whole_state] = t
                job.returns[run] += episode.rewards[t]

            value, ratio = 0.0, 1.0
            if not terminated:  # cut short: the estimate stands in for the rest
                last = episode.states[length]
                fill_policy(policy[last], target_epsilon, FIRST_BEST, job.row)
                value = expectation(q[last], job.row) if variant.control else v[last]
            for t in range(length - 1, -1, -1):
                state, action = episode.states[t], episode.actions[t]
                value = episode.rewards[t] + job.gamma * value
                if variant.every_visit or episode.first_visits[state][action] == t:
                    _average(q[state], q_weights[state], action, value, ratio, variant.weighted, alpha)
                    if variant.control and q_weights[state][action] > 0:
                        policy[state][action] = q[state][action]
                if variant.off_policy:
                    fill_policy(policy[state], target_epsilon, FIRST_BEST, job.row)
                    ratio *= job.row[action] / episode.chances[t]
                if not variant.control and (variant.every_visit or episode.first_visits[state][whole_state] == t):
                    _average(v, v_weights, state, value, ratio, variant.weighted, alpha)
