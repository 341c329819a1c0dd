"""pass@k against counting and the closed form, and evaluation's options from `alignrl eval`."""

import json
from itertools import combinations
from statistics import fmean

import pytest
from scipy.stats import binom

from alignrl_text.sampling.pass_at_k import pass_at_k, pass_metrics
from tests.text import tiny
from tests.text.test_preview import PROMPTS, writes


@pytest.mark.parametrize("k", range(1, 7))
def test_it_is_the_share_of_subsets_that_hold_a_success(k):
    for passed in range(7):
        subsets = combinations([True] * passed + [False] * (6 - passed), k)
        assert pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(("samples", "k", "chance"), [(8, 4, 0.1), (8, 8, 0.5), (2000, 100, 0.003)])
def test_its_expectation_is_the_closed_form(samples, k, chance):
    weights = binom.pmf(range(samples + 1), samples, chance)
    expected = sum(weight * pass_at_k(samples, passed, k) for passed, weight in enumerate(weights))
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_an_unscored_completion_is_not_a_failure():
    found = pass_metrics([1, None, None, 0, 0, 1], [0, 0, 0, 1, 1, 1], 3, None)
    assert [found[f"pass@{k}"] for k in (1, 2, 3)] == pytest.approx([(1 + 1 / 3) / 2, 2 / 3, 1])


def test_a_graded_reward_needs_a_threshold():
    assert pass_metrics([0.2, 0.7], [0, 0], 2, None) == {}
    assert pass_metrics([0.2, 0.7], [0, 0], 2, 0.7)["pass@1"] == 0.5


def says_w5(completions):
    return [float("w5" in text) for text in completions]


def test_an_evaluation_gives_it_for_each_reward_that_is_right_or_wrong():
    task = {"max_new_tokens": 1, "eval_samples": 4000, "eval_group_size": 4, "eval_data": PROMPTS[:7]}
    rewards = [says_w5, lambda completions: [0.5] * len(completions)]
    with tiny.started(writes(w5=0, w6=0, w7=0, w8=0), task=task, reward=rewards) as run:
        found = run.task.evaluate()
    assert "pass@1" not in found
    for k in (1, 2, 4):
        assert found[f"pass@{k}/says_w5"] == pytest.approx(1 - 0.75**k, abs=0.04)


def test_eval_can_ask_for_pass_at_k_or_the_likeliest_tokens(cli, tmp_path):
    (tmp_path / "rewards.py").write_text("def score(completions): return ['w5' in text for text in completions]")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    task = {"data": str(tmp_path / "prompts.txt"), "max_new_tokens": 1}
    model, reward = tiny.save(tmp_path / "start", writes(w5=0, w6=1)), f"{tmp_path}/rewards.py:score"
    run = tiny.train(tmp_path / "run", model, task=task, reward=reward, algorithm={"learning_rate": 0}, iterations=1)

    greedy = json.loads(cli("eval", run.path, "--json", "task.eval_greedy=true")[1])
    assert {sample["completion"] for sample in greedy["samples"]} == {" w6"}
    assert "likeliest" in greedy["evaluated_on"]

    status, output, _ = cli("eval", run.path, "task.eval_group_size=4", "task.eval_samples=16")
    result = json.loads((run.path / "evaluation.json").read_text())
    rewards = [sample["reward"] for sample in result["samples"]]
    assert status == 0 and "pass@4" in output
    assert result["pass@4"] == result["before"]["pass@4"] == fmean(max(rewards[at : at + 4]) for at in range(0, 16, 4))
