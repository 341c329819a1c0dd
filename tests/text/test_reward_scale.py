"""The defaults learn alike from a reward of any offset and scale."""

import statistics

import pytest
import torch

import alignrl
from alignrl_policy_gradient import PPO
from tests.runs import assert_same_run
from tests.text import tiny

FORMS = {"10r": (10, 0), "r/100": (0.01, 0), "r+100": (1, 100), "r/1e9": (1e-9, 0), "1e9r-3e9": (1e9, -3e9)}


def transformed(scale, offset):
    return lambda completion_ids: [scale * odd + offset for odd in tiny.odd_words(None, None, completion_ids)]


def move(run):
    start = tiny.model("llama").state_dict()
    return torch.cat([(weight - start[name]).flatten() for name, weight in run.policy.model.state_dict().items()])


def metrics_of(reward, iterations, algorithm=(), **changes):
    algorithm = {"batch_size": 32, "learning_rate": 3e-3} | dict(algorithm)
    with tiny.started(reward=reward, algorithm=algorithm, **changes) as run:
        return [run.algorithm.iterate(iteration).metrics for iteration in range(1, iterations + 1)]


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "ppo"}},
        {"algorithm": {"name": "grpo"}},
        {"algorithm": {"name": "rloo"}},
        {"algorithm": {"name": "grpo"}, "advantage": {"dr_grpo": True}},
        {"algorithm": {"epochs": 2}, "advantage": {"lam": 0.9}},
        {"algorithm": {}, "value": "critic"},
        {"algorithm": {}, "value": {"name": "critic", "model": tiny.classifier("llama", seed=1, labels=["score"])}},
    ],
    ids=["ppo", "grpo", "rloo", "dr-grpo", "lam", "critic", "reward-model-critic"],
)
def test_every_form_of_a_reward_gives_the_same_weights(tmp_path, changes):
    changes = changes | {"iterations": 6, "algorithm": {"batch_size": 16, "learning_rate": 1e-3} | changes["algorithm"]}
    plain = tiny.train(tmp_path / "r", tiny.model("llama"), **changes)
    assert plain.summary["kl"] != 0
    for name, (scale, offset) in FORMS.items():
        out = tmp_path / name.replace("/", "_")
        run = tiny.train(out, tiny.model("llama"), reward=transformed(scale, offset), **changes)
        assert (move(run) - move(plain)).norm() < 1e-4 * move(plain).norm()
        for line, expected in zip(run.metrics, plain.metrics, strict=True):
            assert line["reward"] == pytest.approx(scale * expected["reward"] + offset, rel=1e-6, abs=0)


def test_the_default_price_is_a_share_of_the_first_deviation_and_then_stands_still():
    seen = []

    def reward(completion_ids):
        seen.append([1000.0 * (at % 2) * (1 + 9 * (len(seen) >= 8)) for at in range(len(completion_ids))])
        return seen[-1]

    prices = [line["kl_coef"] for line in metrics_of(reward, 10)]
    assert prices == pytest.approx([0.05 * statistics.stdev(seen[0])] * 10)


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo"])
def test_kl_coef_stays_in_the_rewards_own_units(name):
    def last_kl(scale, kl_coef):
        lines = metrics_of(transformed(scale, 0), 5, {"name": name, "kl_coef": kl_coef})
        assert lines[-1]["kl_coef"] == pytest.approx(kl_coef)
        return lines[-1]["kl"]

    # GRPO's own division by the deviation makes its unit 1.
    assert last_kl(100, 2.0 if name == "grpo" else 200.0) == pytest.approx(last_kl(1, 2.0), rel=1e-3)
    assert last_kl(1, 0.02) != pytest.approx(last_kl(1, 2.0), rel=0.01)


def test_a_relative_price_beside_an_absolute_one_is_refused():
    with pytest.raises(alignrl.UserError, match="kl_coef=none"):
        alignrl.configure(**tiny.tables(algorithm={"kl_coef": 0.1, "kl_relative": 0.2}))


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo"])
def test_a_reward_that_is_constant_at_first_moves_nothing_and_sets_no_scale(name):
    calls = []

    def late(completion_ids):
        calls.append(None)
        return transformed(0.001 * (len(calls) > 12), 0.1)(completion_ids)

    lines = metrics_of(late, 40, {"name": name, "learning_rate": 0.01})
    assert {line["grad_norm"] for line in lines[:12]} == {0}
    assert (lines[-1]["reward"] - lines[12]["reward"]) / 0.001 > 1.5


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo"])
def test_a_sparse_reward_is_learned(name):
    def rare(completion_ids):
        return [5e-4 * (ids[0] == 9) for ids in completion_ids]

    shares = [line["reward"] / 5e-4 for line in metrics_of(rare, 40, {"name": name, "learning_rate": 0.01})]
    assert shares[0] < 0.1 and statistics.fmean(shares[-5:]) > 0.8


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo"])
def test_outliers_neither_set_the_price_nor_stop_the_learning(name):
    clean = []

    def spoiled(completion_ids):
        clean.append(tiny.odd_words(None, None, completion_ids))
        return [-1e4 if len(clean) % 3 == 1 else clean[-1][0], *clean[-1][1:]]

    lines = metrics_of(spoiled, 40, {"name": name, "learning_rate": 0.01})
    assert lines[-1]["kl_coef"] < 0.2
    assert statistics.fmean(clean[-1]) > statistics.fmean(clean[0]) + 2


@pytest.mark.parametrize("name", ["ppo", "rloo"])
def test_the_statistics_are_in_the_checkpoint(tmp_path, name):
    folder, changes = tiny.save(tmp_path / "start", tiny.model()), {"algorithm": {"name": name, "batch_size": 96}}
    unbroken = tiny.train(tmp_path / "unbroken", folder, iterations=5, **changes)
    tiny.train(tmp_path / "run", folder, iterations=1, **changes)
    alignrl.resume(tmp_path / "run", iterations=4, reward=tiny.odd_words, quiet=True)
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=5, reward=tiny.odd_words, quiet=True))


def test_the_entropy_is_logged_without_a_bonus():
    logits = torch.linspace(0, 3, 32)
    [line] = metrics_of(tiny.odd_words, 1, {"batch_size": 512}, network=tiny.with_logits(logits))
    assert line["entropy"] == pytest.approx(float(torch.distributions.Categorical(logits=logits).entropy()), abs=0.05)


def test_batches_of_one_completion_learn_and_set_a_price():
    lines = metrics_of(transformed(100, 1000), 120, {"batch_size": 1})
    first, last = (statistics.fmean(line["reward"] for line in some) for some in (lines[:20], lines[-20:]))
    assert last > first + 100 and 2 < lines[-1]["kl_coef"] < 20


def test_an_algorithm_whose_kl_coef_must_be_a_number_gets_one():
    class Priced(PPO):
        kl_coef: float = 0.1

    assert alignrl.configure(**tiny.tables() | {"algorithm": Priced}).algorithm.kl_coef > 0
