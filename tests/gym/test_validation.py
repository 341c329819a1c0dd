"""Validation leaves environments, normalizers and tables as they were."""

import pytest

import alignrl
from tests.runs import assert_same_training

POLE = {"name": "gym", "env": "CartPole-v1", "normalize_observations": True, "eval_episodes": 3, "num_envs": 2}
LAKE = {"name": "mdp", "env": "small-gridworld"}
BLACKJACK = {"name": "mdp", "env": "Blackjack-v1", "eval_episodes": 50}
RUNS = {
    "ppo": (POLE | {"eval_greedy": False}, {"name": "ppo", "batch_size": 64, "epochs": 2, "learning_rate": 0.05}),
    "dqn": (POLE, {"name": "dqn", "steps_per_iteration": 128, "learning_starts": 64, "train_every": 64}),
    "deep on a table": (LAKE, {"name": "ppo", "batch_size": 64}),
    "sampled scores": (BLACKJACK, {"name": "q-learning", "runs": 3, "episodes": 20}),
    "exact scores": (LAKE, {"name": "sarsa", "episodes": 3}),
    "prediction": (LAKE, {"name": "td0", "episodes": 3}),
    "planning": (LAKE, {"name": "value-iteration"}),
}


@pytest.mark.parametrize("name", RUNS)
def test_validation_changes_nothing_and_the_best_model_is_the_one_of_its_iteration(tmp_path, name):
    def train(out, iterations=6, **settings):
        task, algorithm = RUNS[name]
        settings |= {"iterations": iterations, "device": "cpu", "quiet": True}
        return alignrl.train(task=task, algorithm=algorithm, out=tmp_path / out, **settings)

    plain, validated = train("plain", eval_every=0), train("validated", eval_every=1)
    assert_same_training(plain, validated)
    assert len(validated.validation) == len(plain.metrics) and validated.validation[-1]["source"] == "held-out"
    scores = [line["reward"] for line in validated.validation]
    has_peaked = name not in ("prediction", "planning") and any(
        score is not None and (scores[-1] is None or score > scores[-1]) for score in scores
    )
    assert ("best" in validated.summary) == has_peaked
    if has_peaked:
        shorter = train("shorter", validated.summary["best"]["iteration"], eval_every=0)
        assert validated.summary["best"]["reward"] == shorter.summary["reward"]
        assert alignrl.evaluate(validated.path / "best", quiet=True)["reward"] == shorter.summary["reward"]


def test_a_long_run_validates_by_default_and_keeps_its_interval_when_extended(tmp_path):
    task = POLE | {"eval_episodes": 1, "max_episode_steps": 16}
    algorithm = {"name": "ppo", "batch_size": 32, "epochs": 1, "minibatches": 1}
    assert not alignrl.train(task=task, algorithm=algorithm, iterations=10, out=tmp_path / "a", quiet=True).validation
    run = alignrl.train(task=task, algorithm=algorithm, iterations=24, out=tmp_path / "b", quiet=True)
    alignrl.resume(run.path, iterations=40, quiet=True)
    assert [line["iteration"] for line in run.validation] == [8, 16, 24, 32, 40]
