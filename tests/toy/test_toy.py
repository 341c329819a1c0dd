import math

import pytest
import torch
from torch.testing import assert_close

import alignrl
from alignrl_toy import ToyReward
from alignrl_toy.language import WORDS, make_model
from alignrl_toy.optimum import objective, optimal_logprobs
from tests.runs import assert_same_run
from tests.text.tiny import own_logprobs


def started(**overrides):
    return alignrl.Setup(alignrl.configure("toy", device="cpu", **overrides)).started()


def trained(**overrides):
    with started(**overrides) as run:
        for iteration in range(1, run.settings.iterations + 1):
            run.algorithm.iterate(iteration)
        return run.task.evaluate()


def test_the_reward_model():
    completions = [" good", " very fun", " not dull", " not good", " good good", " film", ""]
    assert ToyReward().score(["film"] * 7, completions) == [0.5, 1, 0.5, -0.5, 0.5, -0.5, 0]


def test_the_list_holds_all_that_the_model_can_write():
    with started() as run:
        task = run.task
        logprobs, result = task.current_logprobs(), task.evaluate()
    assert_close(logprobs.logsumexp(1), torch.zeros(2).double(), atol=1e-5, rtol=0)
    model = make_model().eval()
    for row in range(0, len(task.everything), 397):
        own = own_logprobs(model, task.everything.prompts[row], task.everything.completions[row]).sum()
        assert float(logprobs.flatten()[row]) == pytest.approx(float(own), abs=1e-4)
    assert result["optimality"] == pytest.approx(0, abs=1e-6) and result["kl"] == pytest.approx(0, abs=1e-6)
    closed_form = 0.2 * (logprobs + task.rewards / 0.2).logsumexp(1).mean()
    assert result["optimal_objective"] == pytest.approx(float(closed_form))


def test_the_exact_reward_is_what_the_sampler_earns():
    with started(task={"temperature": 0.7}) as run:
        scores = run.task.collect(1, 4000, 1).batch.scores.sum(1)
        exact = run.task.evaluate()["reward"]
    assert abs(scores.mean() - exact) < 4 * scores.std() / math.sqrt(len(scores))


@pytest.mark.parametrize("beta", [0.0, 0.05, 3.0])
def test_no_policy_beats_the_optimum(beta):
    generator = torch.Generator().manual_seed(0)
    reference, rewards, *nudges = torch.randn(22, 2, 9, generator=generator, dtype=torch.float64)
    reference = reference.log_softmax(1)
    best = optimal_logprobs(reference, rewards, beta)
    optimum = objective(best, reference, rewards, beta)
    for nudge in nudges:
        assert objective((best.clamp(min=-5) + 0.1 * nudge).log_softmax(1), reference, rewards, beta) < optimum


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_ppo_reaches_the_optimum(seed, cli, tmp_path):
    status, output, _ = cli("train", "toy", f"seed={seed}", "--out", tmp_path / "run")
    assert status == 0 and 0.95 <= alignrl.load(tmp_path / "run").summary["optimality"] <= 1
    assert not any(words in output for words in ("running away", "cannot act", "do not finish", "rewards are equal"))


@pytest.mark.parametrize("algorithm", ["trpo", pytest.param("rloo", marks=pytest.mark.slow)])
def test_the_other_unbiased_presets_reach_it_too(algorithm):
    assert trained(algorithm=algorithm, iterations=40 if algorithm == "trpo" else 120)["optimality"] >= 0.95


@pytest.mark.slow
def test_grpo_settles_elsewhere():
    result = trained(algorithm="grpo")
    assert result["reward"] > result["optimal_reward"] and result["optimality"] < 0.9


def test_optimality_follows_the_users_own_reward_and_is_left_out_where_it_is_undefined():
    def ends_at_once(prompts, completions, **columns):
        return [float(not text) for text in completions]

    with started(reward=ends_at_once, algorithm={"kl_coef": 0}) as run:
        assert run.task.evaluate()["optimal_objective"] == pytest.approx(1)
    for score in (None, 1.0):
        with started(reward=lambda completions, score=score: [score] * len(completions)) as run:
            assert run.task.evaluate().get("optimality") is None


def test_a_run_repeats_resumes_evaluates_and_loads(tmp_path):
    first = alignrl.train("toy", iterations=4, out=tmp_path / "a", quiet=True)
    alignrl.train(first.path / "config.toml", iterations=2, out=tmp_path / "b", quiet=True)
    assert_same_run(first, alignrl.resume(tmp_path / "b", iterations=4, quiet=True))
    assert str(first.summary["optimality"]) in str(alignrl.evaluate(first.path, quiet=True))
    [text] = first.policy.generate(["film"], max_new_tokens=4)
    assert set(text.split()) <= set(WORDS)


@pytest.mark.slow
def test_its_row_in_sanity_passes():
    [row] = alignrl.sanity("kl-regularised")
    assert row.passed
