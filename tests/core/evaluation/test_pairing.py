"""`alignrl eval` of two runs."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

import alignrl
from alignrl import UserError
from alignrl.report.comparison import compare
from tests.core.evaluation.test_evaluate import REWARDS, figures
from tests.text import tiny

WORDS = [f"w{a} w{b}" for a in range(5, 20) for b in range(5, 20)]


@pytest.mark.parametrize("is_binary", [False, True])
def test_the_paired_interval_covers_the_true_difference(is_binary):
    """Prompts differ in difficulty and in what they gain, and each has four samples."""
    rng, prompts, covered = np.random.default_rng(0), [*np.arange(160) % 40], []
    truth = stats.norm(0.5, 5**0.5).expect(expit, lb=-40, ub=40) - 0.5 if is_binary else 0.5
    for _ in range(2000):
        ease, gain = rng.normal(0, 2, 40)[prompts], rng.normal(0.5, 1, 40)[prompts]
        means = np.array([ease + gain, ease])
        after, before = (rng.binomial(1, expit(means)) * 1.0 if is_binary else rng.normal(means)).tolist()
        low, high = compare(figures(after, prompts), figures(before, prompts))["change"]["reward_interval"]
        covered.append(low < truth < high)
    # Three standard errors of a share of 2,000.
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def test_cases_are_paired_by_their_keys():
    after = {"loss": 4.0, "cases": {"loss": {"a": 1.0, "b": 5.0, "c": 2.0, "new": 8.0}}}
    before = {"loss": 4.0, "cases": {"loss": {"c": 4.0, "b": 6.0, "a": 2.0}}}
    expected = stats.ttest_rel([1, 5, 2], [2, 6, 4]).confidence_interval()
    assert compare(after, before)["change"]["loss_interval"] == pytest.approx(expected)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    (folder / "rewards.py").write_text(REWARDS)
    model = tiny.save(folder / "start", tiny.model())
    for seed, name in enumerate(["odd", "even"]):
        task = {"data": WORDS, "eval_samples": 32 + 8 * seed, "lora": 2 * seed or None}
        reward = {"name": "python", "function": f"{folder}/rewards.py:{name}"}
        tiny.train(
            folder / name, model, task=task, reward=reward, seed=seed, iterations=8, algorithm={"batch_size": 32}
        )
    rows = [{"prompt": words, "completion": " w7 w9" * (1 + at % 4)} for at, words in enumerate(WORDS)]
    for name, iterations in (("sft", 10), ("short", 2)):
        changes = {"algorithm": {"name": "sft"}, "reward": None, "iterations": iterations}
        tiny.train(folder / name, model, task={"data": rows}, **changes)
    return folder


def test_two_runs_are_scored_by_the_first_ones_reward_on_its_prompts(runs, cli):
    code, out, _ = cli("eval", runs / "odd", runs / "even", "--json")
    result, first = json.loads(out), alignrl.load(runs / "odd").summary
    assert code == 0 and not list(runs.glob("*/evaluation.json"))
    assert [s["completion"] for s in result["before"]["samples"]] == [s["completion"] for s in first["samples"]]
    assert [s["prompt"] for s in result["samples"]] == [s["prompt"] for s in first["samples"]]
    for sample in result["samples"]:
        ids = tiny.tokenizer().encode(sample["completion"], add_special_tokens=False)
        assert sample["reward"] - sum(token % 2 for token in ids) in (0, 1)  # the text lacks an end token
    assert result["change"]["reward_interval"][1] < 0
    notes = " ".join(result["notes"])
    assert "scored here by 'odd'" in notes and "differ in task.eval_samples" in notes and "own task.lora" in notes


def test_a_run_does_not_differ_from_itself(runs):
    result = alignrl.evaluate(runs / "even", runs / "even", quiet=True)
    assert result["change"]["reward_interval"] == [0, 0] and result["win_rate"] == 0.5 and not result["notes"]


def test_a_supervised_run_is_scored_by_the_other_ones_reward(runs, cli):
    code, out, _ = cli("eval", runs / "sft", runs / "odd")
    assert code == 0 and out.count("difference") == 2 and "win_rate" in out and "scored here by 'odd'" in out
    assert "metrics of 'ppo'" in out


def test_two_supervised_runs_get_a_paired_interval_of_their_loss_per_token(runs):
    result = alignrl.evaluate(runs / "short", runs / "sft", quiet=True)
    first, second = (alignrl.load(runs / name).summary["loss"] for name in ("short", "sft"))
    low, high = result["change"]["loss_interval"]
    assert result["change"]["loss"] == pytest.approx(second - first, abs=1e-5) and low < second - first < high < 0


def test_the_cases_of_a_loss_per_token_have_the_jackknifes_standard_error():
    rows = [{"prompt": words, "completion": f" w{5 + at % 9}" * (1 + at % 7)} for at, words in enumerate(WORDS)]
    with tiny.started(task={"data": rows, "eval_share": 0.5}, algorithm={"name": "sft"}, reward=None) as run:
        cases, examples = run.algorithm.evaluate()["cases"]["loss"], run.algorithm.held_out
        with torch.no_grad():
            losses = np.array([float(run.algorithm.metrics([one])["loss"].sum()) for one in examples])
        tokens = np.array([run.algorithm.units([one]) for one in examples])
    without_one = (losses.sum() - losses) / (tokens.sum() - tokens)
    assert stats.sem([*cases.values()]) == pytest.approx(without_one.std() * (len(tokens) - 1) ** 0.5, rel=0.02)


class Lottery(gym.Env):
    """An episode pays what its seed draws. The action decides how long it lasts, so episodes end out of order."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = self.np_random.normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return self.np_random.normal(size=1).astype(np.float32), self.prize * action, bool(action), False, {}


def test_episodes_are_paired_by_their_start_whatever_the_algorithm_and_the_network(tmp_path):
    task = {"name": "gym", "env": f"{__file__}:Lottery", "eval_episodes": 12}
    alignrl.train(task=task, iterations=1, algorithm={"batch_size": 64}, out=tmp_path / "a", quiet=True)
    changes = {"algorithm": {"name": "trpo", "batch_size": 64}, "seed": 1}
    alignrl.train(task=task | {"hidden": [8]}, iterations=1, out=tmp_path / "b", quiet=True, **changes)
    result = alignrl.evaluate(tmp_path / "a", tmp_path / "b", quiet=True)
    assert result["length"] != result["before"]["length"] and result["reward_std"] > 0.3
    assert result["change"]["reward_interval"] == pytest.approx([0, 0], abs=1e-6)


def test_tabular_runs_differ_by_their_exact_returns_and_bad_pairs_are_refused(tmp_path, cli, runs):
    task = {"name": "mdp", "env": "gridworld"}
    best = alignrl.train(task=task, out=tmp_path / "algorithm=best", quiet=True)
    rough = alignrl.train(task=task, algorithm="ppo", iterations=1, out=tmp_path / "algorithm=ppo", quiet=True)
    code, out, _ = cli("eval", rough.path, best.path, "--json")
    assert code == 0
    assert json.loads(out)["change"]["reward"] == pytest.approx(best.summary["reward"] - rough.summary["reward"])
    with pytest.raises(UserError, match="nothing can measure both"):
        alignrl.evaluate(best.path, runs / "odd")
    assert "one run or two" in cli("eval", best.path, rough.path, best.path)[2]
    assert "no such folder" in cli("eval", best.path, tmp_path / "typo")[2]
    alignrl.train("cliff-walking", algorithm="value-iteration", out=tmp_path / "cliff", quiet=True)
    code, _, error = cli("eval", best.path, tmp_path / "cliff")
    assert code == 2 and "other states or actions" in error


def test_a_checkpoint_is_compared_with_its_run(tmp_path, cli):
    config = {"task": {"name": "mdp", "env": "gridworld"}, "algorithm": "ppo", "checkpoint_every": 1, "quiet": True}
    early, late = (alignrl.train(iterations=count, out=tmp_path / f"run{count}", **config) for count in (1, 2))
    checkpoint = min(late.path.glob("checkpoints/[0-9]*"))
    result = alignrl.evaluate(checkpoint, late.path, quiet=True)
    assert result["change"]["reward"] == pytest.approx(late.summary["reward"] - early.summary["reward"], abs=1e-5)
    assert cli("eval", checkpoint, late.path)[1].count(f"run2/checkpoints/{checkpoint.name}") == 2
