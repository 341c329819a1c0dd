"""Rewards that are so far away, or so small, that they hardly show in the values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignrl_tabular import MDP, expected_return, finish_probability, maze, planning, state_values
from tests.tabular.examples import SOLVERS, every_solver, random_mdp

UP, RIGHT, DOWN, LEFT = range(4)


def serpentine(size):
    """One corridor that winds through the whole square, and the move that leads on from each of its cells."""
    cells, moves = np.full((size, size), "#"), {}
    for row in range(0, size, 2):
        end, move = (size - 1, RIGHT) if row % 4 == 0 else (0, LEFT)
        moves |= {(row, column): move for column in range(size)} | {(row, end): DOWN, (row + 1, end): DOWN}
    for cell in moves:
        cells[cell] = "."
    cells[0, 0], cells[-1, end] = "S", "G"
    return "\n".join(map("".join, cells)), [moves[cell] for cell in sorted(moves)][:-1]


def test_value_iteration_at_the_defaults_leaves_a_long_maze(train, tmp_path):
    text, moves = serpentine(30)
    (tmp_path / "maze.txt").write_text(text)
    summary = train(str(tmp_path / "maze.txt"), "value-iteration").summary
    assert summary["policy"][:-1] == moves
    assert summary["finishes"] == 1
    assert summary["reward"] == pytest.approx(0.95 ** (len(moves) - 1), rel=1e-9, abs=0)


@every_solver
@pytest.mark.parametrize("size", [30, 60])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gamma": 0.5},  # at size 60, the start's value is too small for a float
        {"slip": 0.2},
        {"step_reward": -1},
        {"step_reward": -0.01, "slip": 0.1},
        {"shaping": "potential"},
        {"shaping": "potential", "slip": 0.1},
        {"exit_reward": 1e-9},
        {"exit_reward": 1e-9, "gamma": 1},
        {"step_reward": -1e-9, "exit_reward": 0, "gamma": 1},
        {"gamma": 1, "slip": 0.1},
    ],
    ids=str,
)
def test_every_solver_follows_the_corridor(solve, size, options):
    text, moves = serpentine(size)
    assert solve(maze(text, **options)).policy[:-1].tolist() == moves


@every_solver
def test_an_exit_that_costs_is_avoided(solve):
    mdp = maze(serpentine(30)[0], exit_reward=-1)
    assert finish_probability(mdp, solve(mdp).policy) == 0


@every_solver
@pytest.mark.parametrize("cost", [0, 1])
def test_a_distant_reward_is_found_where_no_episode_ends(solve, cost):
    last = 1200
    back = [(state, 0, 1, max(state - 1, 0), -cost, False) for state in range(last + 1)]
    on = [(state, 1, 1, min(state + 1, last), (state == last) - cost, False) for state in range(last + 1)]
    assert solve(MDP.from_outcomes(back + on, gamma=0.5)).policy.all()


@every_solver
@pytest.mark.parametrize(("gamma", "survival"), [(0.5, 1), (1, 0.5)])
def test_a_faint_reward_beats_giving_up(solve, gamma, survival):
    give_up = [(state, 0, 1, state, 0, True) for state in range(100)]
    on = [(state, 1, survival, state + 1, state == 99, False) for state in range(100)]
    fall = [(state, 1, 1 - survival, state, 0, True) for state in range(100)]
    assert solve(MDP.from_outcomes(give_up + on + fall, gamma=gamma)).policy[:-1].all()


def test_tiny_values_of_a_large_chain_keep_their_digits():
    """Each state is left with probability 1/2, so it is worth (γ/2) / (1 - γ/2) of the next."""
    outcomes = [(state, 0, 0.5, state + on, on and state == 1499, False) for state in range(1500) for on in (0, 1)]
    mdp = MDP.from_outcomes(outcomes, gamma=0.9, start=0)
    assert expected_return(mdp, [0] * 1501) == pytest.approx((0.45 / 0.55) ** 1500 / 0.9, rel=1e-9, abs=0)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2]))
def test_solvers_find_one_policy_that_is_optimal_in_every_cell(seed, slip):
    cells = np.random.default_rng(seed).choice([".", "#"], (6, 40), p=[0.75, 0.25])
    cells[0], cells[0, 0], cells[0, -1] = ".", "S", "G"
    mdp = maze("\n".join(map("".join, cells)), gamma=0.3, slip=slip)
    state, action, chance, following, reward, _ = mdp.outcomes
    best = np.zeros(mdp.states)
    for _ in range(200):
        q = np.zeros(mdp.allowed.shape)
        np.add.at(q, (state, action), chance * (reward + mdp.gamma * best[following]))
        best = q.max(1)
    first, *others = (solve(mdp).policy.tolist() for solve in SOLVERS.values())
    assert state_values(mdp, first) == pytest.approx(best, rel=1e-9, abs=0)
    assert others == [first] * len(others)


@pytest.mark.parametrize("name", ["value iteration", "truncated"])
@pytest.mark.parametrize("tolerance", [1e-8, 1e-3])
def test_a_problem_that_mixes_quickly_needs_no_linear_solve(monkeypatch, name, tolerance):
    mdp = random_mdp(0, 0.9, states=300)
    best = planning.policy_iteration(mdp).policy
    monkeypatch.setattr("alignrl_tabular.chains.solve", None)
    assert SOLVERS[name](mdp, tolerance=tolerance).policy.tolist() == best.tolist()
