import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from alignrl_tabular import (
    MDP,
    ConvergenceError,
    action_values,
    advantages,
    expected_return,
    finish_probability,
    greedy_policy,
    iterative_evaluation,
    occupancy,
    policy_iteration,
    problem,
    state_values,
)
from alignrl_tabular.chains import Chain
from tests.tabular.examples import SOLVERS, dense_values, every_solver, random_mdp, random_policy

seeds = st.integers(0, 10**6)
mdps = st.builds(random_mdp, seeds, st.sampled_from([0.0, 0.5, 0.95, 1.0]))
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@quick
@given(mdps, seeds)
def test_every_evaluation_gives_the_dense_answer(mdp, seed):
    policy = random_policy(mdp, seed)
    expected = pytest.approx(dense_values(mdp, policy), abs=1e-6)
    assert state_values(mdp, policy) == expected
    assert iterative_evaluation(mdp, policy).values == expected
    assert iterative_evaluation(mdp, policy, in_place=True).values == expected
    assert (policy * np.where(mdp.allowed, action_values(mdp, policy), 0)).sum(1) == expected


@quick
@given(mdps)
def test_every_solver_finds_the_best_of_all_policies(mdp):
    policies = itertools.product(*map(np.flatnonzero, mdp.allowed))
    best = np.max([dense_values(mdp, np.eye(mdp.actions)[list(policy)]) for policy in policies], 0)
    for solve in SOLVERS.values():
        plan = solve(mdp)
        assert plan.values == pytest.approx(best, abs=1e-6)
        assert state_values(mdp, plan.policy) == pytest.approx(best, abs=1e-6)


@quick
@given(st.builds(random_mdp, seeds, st.sampled_from([0.5, 0.99])), st.sampled_from([1.0, 1e-2]))
def test_a_discounted_answer_is_within_the_tolerance(mdp, tolerance):
    best = policy_iteration(mdp).values
    for solve in SOLVERS.values():
        assert np.abs(solve(mdp, tolerance=tolerance).values - best).max() <= tolerance


@quick
@given(mdps, seeds)
def test_improvement_never_lowers_a_value(mdp, seed):
    values = state_values(mdp, random_policy(mdp, seed))
    assert (state_values(mdp, greedy_policy(mdp, values)) >= values - 1e-9).all()


@quick
@given(mdps, seeds)
def test_the_performance_difference_identity(mdp, seed):
    old, new = random_policy(mdp, seed), random_policy(mdp, seed + 1)
    gain = occupancy(mdp, new) @ (new * advantages(mdp, old)).sum(1)
    assert gain == pytest.approx(mdp.start @ (dense_values(mdp, new) - dense_values(mdp, old)), abs=1e-9)
    assert gain == pytest.approx(expected_return(mdp, new) - expected_return(mdp, old), abs=1e-9)


@quick
@given(seeds)
def test_solvers_agree_when_undiscounted_policies_can_loop(seed):
    """Moves are free or cost 1, so some loops are harmless. Exits pay either sign."""
    rng, outcomes = np.random.default_rng(seed), []
    for state in range(4):
        outcomes += [(state, action, 1, rng.integers(4), -rng.integers(2), False) for action in range(2)]
        outcomes.append((state, 2, 1, state, rng.integers(-2, 3), True))
    mdp = MDP.from_outcomes(outcomes, gamma=1)
    best = np.max([Chain.of(mdp, np.array(policy)).values(1) for policy in itertools.product(range(3), repeat=4)], 0)
    for solve in SOLVERS.values():
        plan = solve(mdp)
        assert plan.values == pytest.approx(best, abs=1e-7)
        assert state_values(mdp, plan.policy) == pytest.approx(best, abs=1e-7)


@pytest.mark.parametrize("sweeps", [None, 3])
def test_policy_iteration_recovers_from_a_policy_that_never_ends(sweeps):
    mdp, always_up = problem("small-gridworld"), [0] * 16
    with pytest.raises(ConvergenceError, match="state 1 diverges"):
        state_values(mdp, always_up)
    distances = [min(row + column, 6 - row - column) for row in range(4) for column in range(4)]
    assert -policy_iteration(mdp, always_up, sweeps=sweeps).values == pytest.approx(distances)


@every_solver
def test_of_tied_actions_the_one_that_ends_is_taken(solve):
    """With no discount, waiting looks as good as walking to the prize, but waiting for ever wins nothing."""
    waits = [(state, 0, 1, state, 0, False) for state in range(3)]
    walks = [(state, action, 1, state + 1, state == 2, False) for state in range(3) for action in (1, 2)]
    mdp = MDP.from_outcomes(waits + walks, gamma=1)
    assert state_values(mdp, solve(mdp).policy).tolist() == [1, 1, 1, 0]


@every_solver
def test_a_limit_hit_before_convergence_is_an_error(solve):
    with pytest.raises(ConvergenceError, match="not converged after 2 iterations"):
        solve(problem("gridworld"), max_iterations=2)


@every_solver
@pytest.mark.parametrize(
    "outcomes",
    [
        [(0, 0, 1, 0, -1, False)],
        [(0, 0, 1, 0, 1, False)],
        [(0, 0, 1, 1, 3, False), (1, 0, 1, 0, -1, False), (0, 1, 1, 0, 5, True), (1, 1, 1, 0, 5, True)],
    ],
)
def test_a_value_that_diverges_is_an_error(solve, outcomes):
    with pytest.raises(ConvergenceError, match="diverges"):
        solve(MDP.from_outcomes(outcomes, gamma=1), max_iterations=100)


def test_a_loop_that_no_episode_enters_does_not_spoil_the_return():
    mdp = MDP.from_outcomes(
        [(0, 0, 0.5, 0, 1, False), (0, 0, 0.5, 0, 1, True), (1, 0, 1, 1, -1, False)], gamma=1, start=0
    )
    assert expected_return(mdp, [0, 0]) == pytest.approx(2)
    assert occupancy(mdp, [0, 0]) == pytest.approx([2, 0])


def test_an_episode_finishes_unless_it_enters_a_loop():
    outcomes = [(0, 0, 0.25, 0, 0, True), (0, 0, 0.75, 1, 0, False), (0, 1, 1, 0, 0, True), (1, 0, 1, 1, 0, False)]
    mdp = MDP.from_outcomes(outcomes, gamma=0.9, start=0)
    assert [finish_probability(mdp, [action, 0]) for action in (0, 1)] == [0.25, 1]


def test_a_well_connected_chain_with_one_reward_is_not_factorised(monkeypatch):
    """Its factors would be dense."""
    rng, states = np.random.default_rng(0), 3000
    entries = (np.full(2 * states, 0.5), rng.integers(states, size=2 * states), np.arange(states + 1) * 2)
    transitions, rewards = sparse.csr_array(entries, (states, states)), np.eye(states, 1, -entries[1][0])
    monkeypatch.setattr("scipy.sparse.linalg.splu", None)
    values = state_values(MDP.from_arrays(transitions, rewards, gamma=0.9), [0] * states)
    assert values == pytest.approx(rewards[:, 0] + 0.9 * (transitions @ values), abs=1e-12)


def test_large_chains_are_solved_whether_they_mix_quickly_or_slowly():
    rng, states = np.random.default_rng(0), 3000
    entries = (np.full(4 * states, 0.25), rng.integers(states, size=4 * states), np.arange(states + 1) * 4)
    transitions, rewards = sparse.csr_array(entries, (states, states)), rng.random((states, 1))
    values = state_values(MDP.from_arrays(transitions, rewards, gamma=0.99), [0] * states)
    assert values == pytest.approx(rewards[:, 0] + 0.99 * (transitions @ values), abs=1e-9)
    walk = state_values(problem("random-walk", states=states), [0] * states)
    assert walk == pytest.approx(np.arange(1, states + 1) / (states + 1), abs=1e-9)
