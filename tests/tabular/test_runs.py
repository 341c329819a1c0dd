"""The methods as runs: resuming, saving, and the deep methods on the mdp task."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import alignrl
from alignrl import Need, Setup, UserError
from alignrl_tabular import ConvergenceError, expected_return, policy_iteration, problem, state_values
from alignrl_tabular.plugin import alignrl_recipes
from tests.tabular.examples import Match, random_mdp


def outcome(run):
    metrics = [{key: value for key, value in line.items() if key != "seconds"} for line in run.metrics]
    return metrics, run.summary, {path.name: path.read_bytes() for path in run.model_folder.iterdir()}


@pytest.mark.parametrize(
    ("env", "name", "options"),
    [
        ("FrozenLake-v1", "double-q-learning", {"runs": 2, "final_epsilon": 0.0, "final_alpha": 0.01}),
        ("random-walk", "td0", {}),
        ("blackjack", "off-policy-mc-control", {}),
        ("blackjack", "mc-prediction", {"policy": "stick-on-20"}),
        ("Blackjack-v1", "sarsa", {"episodes": 20}),
        ("gambler", "ppo", {"batch_size": 64}),
    ],
)
def test_a_resumed_learner_matches_an_unbroken_one(train, env, name, options):
    whole, half = (train(env, name, iterations=count, task={"eval_episodes": 5}, **options) for count in (4, 2))
    assert outcome(alignrl.resume(half.path, iterations=4, quiet=True)) == outcome(whole)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("value-iteration", {"in_place": True}),
        ("policy-iteration", {}),
        ("policy-iteration", {"sweeps": 2}),
        ("policy-evaluation", {}),
    ],
)
def test_a_planner_that_hits_its_limit_has_no_result_and_resumes_exactly(train, tmp_path, name, options):
    with pytest.raises(ConvergenceError, match="not converged after 2 iterations"):
        train("gridworld", name, iterations=2, **options)
    assert not alignrl.load(tmp_path / "run0").finished
    resumed = alignrl.resume(tmp_path / "run0", iterations=1000, quiet=True)
    assert outcome(resumed) == outcome(train("gridworld", name, **options))


@pytest.mark.parametrize(
    ("name", "iterations"), [("policy-iteration", 100), ("q-learning", 2), ("td0", 2), ("ppo", 2), ("dqn", 2)]
)
def test_a_saved_policy_acts_and_is_adopted(train, name, iterations):
    run = train("gambler", name, iterations=iterations, task={"env_kwargs": {"goal": 8}})
    policy = alignrl.load(run.path).policy
    assert [policy.act(capital) for capital in range(9)] == run.summary["policy"]
    with Setup(alignrl.configure(run.path / "config.toml")).started() as fresh:
        fresh.algorithm.adopt(run.model_folder)
        assert fresh.algorithm.evaluate()["values"].tolist() == run.summary["values"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo", {"iterations": 40}),
        ("ppo", {"iterations": 40, "value": "mlp", "entropy_coef": 0.001, "kl_coef": 0.001}),
        ("trpo", {"iterations": 40}),
        ("dqn", {"iterations": 15}),
    ],
)
def test_deep_methods_honour_action_sets_and_are_scored_exactly(train, name, options):
    mdp = random_mdp(3, 1.0)
    assert not mdp.allowed.all()  # and the env refuses an action that is not allowed
    summary = train(mdp, name, **options).summary
    learned = summary.get("probabilities", summary["policy"])
    assert summary["values"] == pytest.approx(state_values(mdp, learned))
    assert summary["reward"] == pytest.approx(expected_return(mdp, learned))
    best, before = mdp.start @ policy_iteration(mdp).values, summary["before"]["reward"]
    assert summary["reward"] - before > 0.9 * (best - before) > 0


def test_groups_are_whole_episodes_from_one_start():
    config = alignrl.configure("small-gridworld", algorithm={"name": "ppo", "group_size": 4}, device="cpu")
    with Setup(config).started() as run:
        batch = run.task.collect(1, 64, 4).batch
        assert torch.equal(run.task.features(batch, Need.VECTORS).argmax(-1), run.task.features(batch, Need.STATE_IDS))
    assert batch.terminated.all()
    starts = [batch.observations[batch.group == group, 0].tolist() for group in batch.group.unique()]
    assert all(group == group[:1] * 4 for group in starts)
    assert len({group[0] for group in starts}) > 1


def test_states_and_actions_keep_the_problems_own_names(train):
    run = train("car-rental", "policy-iteration", policy="never-move", task={"env_kwargs": {"capacity": 10}})
    assert run.policy.act((10, 0)) == run.summary["policy"][110] > 0 >= run.policy.act((0, 10))
    for policy in (run.summary["policy"], str(run.path)):
        again = train("car-rental", "policy-evaluation", policy=policy, task={"env_kwargs": {"capacity": 10}})
        assert again.summary["estimates"] == pytest.approx(run.summary["values"])


@pytest.mark.parametrize(("name", "iterations"), [("policy-evaluation", None), ("ppo", 1)])
def test_the_folder_of_a_run_stands_for_its_random_policy_and_not_the_greedy_one(train, name, iterations):
    earlier = train("gridworld", name, iterations=iterations)
    again = train("gridworld", "policy-evaluation", policy=str(earlier.path), method="solve")
    assert again.summary["values"] == pytest.approx(earlier.summary["values"])


@pytest.mark.parametrize("name", ["ppo", "dqn", "td0"])
def test_the_summary_holds_the_policy_where_there_is_no_model(train, name):
    run = train(partial(Match, Discrete(3), lambda seen: seen - 1), name, iterations=3, task={"eval_episodes": 4})
    assert run.summary["policy"] == [run.policy.act(seen) for seen in range(3)]
    if name == "td0":
        assert run.summary["probabilities"] == [[1 / 3] * 3] * 3
    else:
        assert run.summary["policy"] == [-1, 0, 1]


@pytest.mark.parametrize("file", ["map.txt", "MAZE.TXT", "Maze.Txt"])
def test_the_summary_of_a_grid_can_be_drawn(train, tmp_path, file):
    (tmp_path / file).write_text("S#G\n...\n")
    summary = train(str(tmp_path / file), "value-iteration").summary
    grid = summary["grid"]
    arrows = {state: grid["actions"][action] for state, action in enumerate(summary["policy"])}
    arrows |= {None: "#"} | {state: grid["marks"][str(state)] for state in grid["terminal"]}
    assert ["".join(arrows[state] for state in row) for row in grid["rows"]] == ["↓#G", "→→↑"]


def test_a_file_may_make_the_mdp_and_may_not_change_it_under_a_run(train, tmp_path):
    source = "from alignrl_tabular import MDP\nmake = lambda pay: MDP.from_arrays([[[1]]], [[pay * {}]], gamma=0.5)"
    (tmp_path / "own.py").write_text(source.format(1))
    run = train(f"{tmp_path}/own.py:make", "td0", iterations=1, task={"env_kwargs": {"pay": 3}})
    assert run.summary["exact_values"] == [6]
    assert run.config["task"]["gamma"] == 0.5
    (tmp_path / "own.py").write_text(source.format(2))
    with pytest.raises(UserError, match="The MDP has changed"):
        alignrl.resume(run.path, iterations=2, quiet=True)


def test_the_tasks_gamma_overrides_the_mdps_without_changing_it(train):
    mdp = problem("gridworld")
    assert train(mdp, "value-iteration", task={"gamma": 0}).summary["values"][:4] == [0, 10, 0, 5]
    assert mdp.gamma == 0.9


@pytest.mark.parametrize(("task", "env"), [("mdp", "random-walk"), ("gym", "FrozenLake-v1")])
def test_a_run_may_be_named_after_its_problem(tmp_path, monkeypatch, task, env):
    monkeypatch.chdir(tmp_path)
    alignrl.train(task={"name": task, "env": env}, algorithm="td0", out=env, iterations=1, quiet=True)
    assert len(alignrl.resume(env, iterations=2, quiet=True).metrics) == 2


@pytest.mark.parametrize(
    ("env", "name", "options", "message"),
    [
        ("gridwrld", "sarsa", {}, "Did you mean 'gridworld'"),
        ("missing.txt", "sarsa", {}, "Cannot read the maze"),
        ("CartPole-v1", "sarsa", {}, "observations that can be counted"),
        ("Blackjack-v1", "value-iteration", {}, "has no P table"),
        ("blackjack", "td0", {"policy": "stick-on-2"}, "Did you mean 'stick-on-20'"),
        ("gridworld", "td0", {"policy": [0, 1]}, "algorithm.policy: The policy has shape"),
        ("gridworld", "td0", {"policy": [9] * 25}, "action 9 in state 0"),
        ("gridworld", "td0", {"policy": np.ones((25, 4))}, "not a distribution"),
        ("gridworld", "td0", {"policy": lambda state: 1 / state}, "failed on the observation 0"),
    ],
)
def test_bad_input_gets_a_message(train, env, name, options, message):
    with pytest.raises(UserError, match=message):
        train(env, name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [path.stem for path in alignrl_recipes()])
def test_every_recipe_ends_with_a_policy_that_has_a_value(tmp_path, recipe):
    summary = alignrl.train(recipe, out=tmp_path / "run", quiet=True).summary
    assert np.isfinite(summary["reward"])
    assert len(summary["values"]) == len(summary["policy"])
