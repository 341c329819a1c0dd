import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse

from alignrl import UserError
from alignrl_gym import StateIds
from alignrl_tabular import (
    MDP,
    MDPEnv,
    action_values,
    finish_probability,
    from_gymnasium,
    maze,
    policy_iteration,
    problem,
    state_values,
    uniform_policy,
    value_iteration,
)
from alignrl_tabular.spaces import every_observation

TRANSITIONS = np.array([[[0.5, 0.5], [1, 0]], [[0, 1], [0.25, 0.75]]])
REWARDS = np.array([[1.0, 0], [2, 3]])


def test_dense_sparse_and_per_transition_arrays_give_one_model():
    expected = np.linalg.solve(np.eye(2) - 0.9 * TRANSITIONS[[0, 1], [0, 1]], [1, 3])
    for transitions, rewards in [
        (TRANSITIONS, REWARDS),
        (TRANSITIONS.tolist(), REWARDS.tolist()),
        (sparse.csr_array(TRANSITIONS.reshape(4, 2)), REWARDS),
        (TRANSITIONS, REWARDS[..., None].repeat(2, -1)),
    ]:
        assert state_values(MDP.from_arrays(transitions, rewards, gamma=0.9), [0, 1]) == pytest.approx(expected)


def test_terminal_states_end_the_episode_and_action_sets_bind():
    mdp = MDP.from_arrays(TRANSITIONS, REWARDS, gamma=1, terminal=[1], allowed=[[True, False], [True, True]])
    assert action_values(mdp, [0, 1]).tolist() == [[2, -np.inf], [0, -np.inf]]
    with pytest.raises(UserError, match="action 1 in state 0, which does not offer it"):
        state_values(mdp, [1, 0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.5, 0.4], "state 1, action 0 sum to 0.9, not 1"),
        ([0, 0], "state 1, action 0 sum to 0, not 1"),
        ([1.5, -0.5], "state 1, action 0 is negative"),
        ([np.nan, 1], "state 1, action 0 is negative or NaN"),
    ],
)
def test_bad_probabilities_name_the_state_and_action(row, message):
    transitions = TRANSITIONS.copy()
    transitions[1, 0] = row
    with pytest.raises(UserError, match=message):
        MDP.from_arrays(transitions, REWARDS, gamma=0.9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [[1, np.inf], [0, 0]]}, "reward for state 0, action 1 is not finite"),
        ({"rewards": [1, 2]}, "has shape"),
        ({"transitions": TRANSITIONS[0]}, "has shape"),
        ({"gamma": 1.1}, "gamma must be"),
        ({"start": 2}, "start must be"),
        ({"start": [0.5, 0.6]}, "start must be"),
        ({"terminal": [0, 1]}, "Every state"),
        ({"terminal": [2]}, "terminal must list states"),
    ],
)
def test_bad_arrays_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        MDP.from_arrays(**{"transitions": TRANSITIONS, "rewards": REWARDS, "gamma": 0.9} | changes)


def test_a_goal_that_is_not_absorbing_still_ends_the_episode():
    env = gym.make("CliffWalking-v1")
    assert env.unwrapped.P[47][0][0][1] != 47
    assert value_iteration(from_gymnasium(env, 1.0)).values[36] == pytest.approx(-13)


def test_repeated_next_states_add_up():
    env = gym.make("FrozenLake-v1")
    assert [entry[1] for entry in env.unwrapped.P[0][0]] == [0, 0, 4]
    mdp = from_gymnasium(env, 0.99)
    assert mdp.transitions[0, 0] == pytest.approx(2 / 3)
    assert value_iteration(mdp).values[0] == pytest.approx(0.54203, abs=5e-6)


class Tabled(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)
    P = [[[(1.0, 1, 4, True)]], [[(1.0, 1, 8, True)]]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.random() < 0.25), {}


def test_a_start_that_the_table_does_not_state_is_estimated():
    assert from_gymnasium(Tabled(), 1).start[1] == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / 2000))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reset": lambda self, seed: 0}, "reset must return"),
        ({"reset": lambda self, seed: (2, {})}, "does not fit Discrete"),
        ({"reset": lambda self: (0, {})}, "failed on reset"),
        ({"P": [None, None]}, r"P\[0\] must hold"),
        ({"P": [[[("half", 1, 0, True)]]]}, r"P\[0\]\[0\] must list"),
    ],
)
def test_a_faulty_env_with_a_table_is_explained(changes, message):
    with pytest.raises(UserError, match=message):
        from_gymnasium(type("Faulty", (Tabled,), changes)(), 1)


def test_a_table_is_not_trusted_behind_a_wrapper_that_changes_rewards():
    with pytest.raises(UserError, match="TransformReward"):
        from_gymnasium(gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: -reward), 0.9)


def test_the_env_of_an_mdp_samples_its_probabilities():
    env, draws = MDPEnv(MDP.from_arrays(TRANSITIONS, REWARDS, gamma=0.9, start=1)), 4000
    env.reset(seed=0)
    stays = sum(env.reset()[0] == env.step(1)[0] for _ in range(draws))
    assert stays / draws == pytest.approx(0.75, abs=4 * np.sqrt(0.75 * 0.25 / draws))


def test_observations_are_listed_in_the_order_of_their_ids():
    parts = {"b": gym.spaces.MultiDiscrete([2, 3], start=[1, -1]), "a": gym.spaces.MultiBinary(2)}
    space = gym.spaces.Tuple([gym.spaces.Discrete(2, start=5), gym.spaces.Dict(parts)])
    assert [StateIds(space)(observation) for observation in every_observation(space)] == list(range(48))


def test_blackjack_agrees_with_playing_gymnasiums_game(train):
    def stick_on_18(hand):
        return int(hand[0] < 18)

    exact = train("blackjack", "policy-evaluation", policy=stick_on_18).summary["reward"]
    task = {"env_kwargs": {"sab": False}, "eval_episodes": 4000}
    played = train("Blackjack-v1", "mc-prediction", policy=stick_on_18, iterations=1, task=task).summary
    assert played["reward"] == pytest.approx(exact, abs=4 * played["reward_std"] / np.sqrt(4000))


@pytest.mark.parametrize(
    "text", ["S.#.\r\n#.##\r\n#..G\r\n", "\n  S #.  \n  # ##  \n  #  G\t\n \n"], ids=["plain", "in spaces"]
)
def test_a_maze_is_worth_the_discounted_exit(text):
    mdp = maze(text, gamma=0.5)
    assert mdp.grid.rows == [[0, 1, None, None], [None, 2, None, None], [None, 3, 4, 5]]
    assert value_iteration(mdp).values == pytest.approx([1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 0], abs=1e-8)


@pytest.mark.parametrize("slip", [0, 0.2])
def test_a_potential_leaves_every_advantage_as_it_was(slip):
    plain, shaped = maze(slip=slip), maze(slip=slip, shaping="potential")
    policy, inside = uniform_policy(plain.allowed), ~plain.terminal
    shift = action_values(shaped, policy)[inside] - action_values(plain, policy)[inside]
    assert np.ptp(shift, axis=1).max() < 1e-12 < np.abs(shift).min()
    assert finish_probability(shaped, policy_iteration(shaped).policy) == 1


def test_a_maze_lists_its_outcomes_in_the_order_that_stored_runs_have_a_digest_of():
    """By action, then by state, then by the direction that the move really takes."""
    expected = []
    for action in range(4):
        for direction in range(4):
            leaves = direction == 1
            expected.append((0, action, 0.625 if direction == action else 0.125, leaves, 3 * leaves - 1, leaves))
        expected += [(1, 0, 1, 1, 0, True)] * (action == 0)
    outcomes = maze("SG", slip=0.5, exit_reward=3, step_reward=-1).outcomes
    assert list(zip(*outcomes, strict=True)) == expected
    assert [column.dtype for column in outcomes] == [np.int64, np.int64, float, np.int64, float, bool]


def test_a_maze_is_built_and_solved_in_under_a_kilobyte_a_cell():
    value_iteration(maze(gamma=1))  # so that no import is counted
    tracemalloc.start()
    try:
        value_iteration(maze("\n".join(["S" + "." * 99, *["." * 100] * 98, "." * 99 + "G"])))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 100**2


def test_a_bonus_for_being_near_the_exit_teaches_loitering():
    hacked = maze(shaping="bonus")
    assert finish_probability(hacked, policy_iteration(hacked).policy) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S.x\n..G", "'x' in line 1, column 3"),
        ("S..", "needs an exit"),
        ("", "needs a start"),
        ("S#G", "No path"),
        ("S.G\n   \n...", "Line 2 .* blank"),
        ("S..\n#  \n#.G", "Line 2 .* space"),
        ("S..\n .G", "Line 2 .* space"),
    ],
)
def test_bad_mazes_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        maze(text)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gamber", {}, "Did you mean 'gambler'"),
        ("gambler", {"head": 0.3}, "Did you mean 'heads'"),
        ("gambler", {"heads": 1.5}, "heads cannot be 1.5"),
        ("small-gridworld", {"size": 0}, "size cannot be 0"),
        ("maze", {"shaping": "distance"}, "shaping cannot be"),
    ],
)
def test_bad_problem_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        problem(name, **options)
