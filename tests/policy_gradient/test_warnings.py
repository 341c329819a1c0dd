import numpy as np
import pytest

import alignrl
from alignrl_policy_gradient.warnings import Monitor
from tests.bandit import Bandit
from tests.text import tiny

CAPPED, EQUAL, FELL, COLLAPSED = "Most completions do not finish", "rewards are equal", "from its peak", "collapsed"
USELESS, MESSAGES = "of no use", "list of messages"
WARNINGS = (CAPPED, EQUAL, FELL, COLLAPSED, USELESS, MESSAGES, "running away", "cannot act")


def warnings_of(tables):
    said = []
    with alignrl.Setup(alignrl.configure(tables), said.append).started() as run:
        for iteration in range(1, run.settings.iterations + 1):
            run.algorithm.iterate(iteration)
    return [words for text in said for words in WARNINGS if words in text]


def never_ends():
    return tiny.with_logits([-30.0] + [0.0] * 31)


def soon_ends():
    return tiny.with_logits([3.0] + [0.0] * 31)


def test_equal_rewards_in_every_group_are_pointed_out_once():
    def by_prompt(prompts, completions):
        return [0.1 * len(prompt) for prompt in prompts]

    grouped = {"name": "grpo", "group_size": 4}
    assert warnings_of(tiny.tables(soon_ends(), reward=by_prompt, algorithm=grouped, iterations=12)) == [EQUAL]
    assert warnings_of(tiny.tables(soon_ends(), reward=lambda completions: [1] * len(completions))) == [EQUAL]
    assert warnings_of(tiny.tables(algorithm=grouped)) == []
    assert warnings_of(tiny.tables(reward=by_prompt)) == []


@pytest.mark.parametrize(("equal", "expected"), [(range(2, 6), []), (range(2, 12), ["rewards are equal"])])
def test_later_in_a_run_equal_rewards_must_last(equal, expected):
    class Quiet(Bandit):
        def collect(self, iteration, *sizes):
            rollout = super().collect(iteration, *sizes)
            rollout.batch.scores *= iteration not in equal
            return rollout

    tables = {"task": Quiet, "algorithm": {"name": "rloo", "learning_rate": 0}, "iterations": 12}
    assert warnings_of(tables) == expected


@pytest.mark.parametrize(("kl_coef", "expected"), [(0.001, ["running away"]), (10.0, [])])
def test_a_kl_that_runs_away_is_pointed_out(kl_coef, expected):
    loop = {"kl_coef": kl_coef, "learning_rate": 0.3, "batch_size": 256}
    # The bandit's value is a constant, so it is of no use.
    assert warnings_of({"task": Bandit(arms=40, pulls=6), "algorithm": loop, "iterations": 40}) == [USELESS, *expected]


def test_a_kl_that_costs_more_than_any_reward_pays_is_pointed_out():
    class Drifted(Bandit):
        def reference_logprobs(self, batch):
            return super().reference_logprobs(batch) - 1

    def tables(kl_coef):
        return {"task": Drifted(pulls=20), "algorithm": {"kl_coef": kl_coef}, "iterations": 1}

    assert (warnings_of(tables(5.0)), warnings_of(tables(0.01))) == (["running away"], [])


def test_unfinished_text_is_pointed_out_only_where_it_should_end():
    expected = ["Most completions do not finish"]
    chat = {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE)}
    assert warnings_of(tiny.tables(never_ends(), task=chat)) == expected
    assert warnings_of(tiny.tables(never_ends(), algorithm={"unfinished_penalty": 1})) == expected
    assert warnings_of(tiny.tables(never_ends())) == []
    assert warnings_of(tiny.tables(soon_ends(), task=chat)) == []


def test_a_policy_that_learns_never_to_stop_is_pointed_out():
    def long(completion_ids, **columns):
        return [len(ids) - (ids[-1] == tiny.EOS) for ids in completion_ids]

    loop = {"batch_size": 32, "learning_rate": 0.1, "kl_coef": 0}
    assert warnings_of(tiny.tables(soon_ends(), reward=long, algorithm=loop, iterations=25))[0] == CAPPED


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_the_length_cap_comes_before_what_it_may_have_caused(name):
    def unsolved(completions):
        return [0] * len(completions)

    chat = {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE), "data": [[{"role": "user", "content": "w5"}]]}
    tables = tiny.tables(never_ends(), reward=unsolved, algorithm={"name": name}, iterations=3)
    assert warnings_of(tables) == [CAPPED, EQUAL]
    assert warnings_of(tables | {"task": tables["task"] | chat}) == [CAPPED, MESSAGES, EQUAL]


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (lambda iteration: min(iteration, 40 - iteration), [FELL]),
        (lambda iteration: -iteration, [FELL]),
        (lambda iteration: min(iteration, 20), []),
        (lambda iteration: 0, []),
    ],
    ids=["peak", "worse", "plateau", "noise"],
)
def test_a_reward_that_falls_back_is_pointed_out(level, expected):
    class Scripted(Bandit):
        def collect(self, iteration, *sizes):
            rollout = super().collect(iteration, *sizes)
            rollout.batch.scores += level(iteration) / 10
            return rollout

    for seed in range(3):
        loop = {"name": "rloo", "learning_rate": 0}
        assert warnings_of({"task": Scripted, "algorithm": loop, "iterations": 40, "seed": seed}) == expected


@pytest.mark.parametrize(("best_arm_pays", "expected"), [(range(1, 41), []), (range(1, 2), [COLLAPSED])])
def test_entropy_that_collapses_short_of_the_best_reward_is_pointed_out(best_arm_pays, expected):
    class Fickle(Bandit):
        def collect(self, iteration, *sizes):
            rollout = super().collect(iteration, *sizes)
            rollout.batch.scores *= (rollout.batch.actions < 2) | (iteration in best_arm_pays)
            return rollout

    tables = {"task": Fickle, "algorithm": {"name": "rloo", "learning_rate": 1}, "iterations": 40}
    assert [words for words in warnings_of(tables) if words != EQUAL] == expected


@pytest.mark.parametrize(("value_coef", "expected"), [(0.5, []), (0, [USELESS])])
def test_a_useless_value_is_pointed_out(value_coef, expected):
    def by_prompt(prompts):
        return [len(prompt) for prompt in prompts]

    loop = {"value_coef": value_coef, "learning_rate": 0}
    assert warnings_of(tiny.tables(reward=by_prompt, algorithm=loop, iterations=25)) == expected


@pytest.mark.parametrize(
    ("tables", "warned"),
    [
        ({"objective": {"clip": 0.1}}, True),
        ({"objective": {"clip_high": 0.28}}, True),
        ({"objective": {"name": "cispo", "clip_high": 1}}, True),
        ({"value": {"clip": 0.2}}, True),
        ({"algorithm": {"stop_kl": 0.01}}, True),
        ({"objective": {"clip": 0.1}, "algorithm": {"epochs": 2}}, False),
        ({"objective": {"clip": 0.1}, "algorithm": {"minibatches": 2}}, False),
        ({"objective": "gspo"}, False),
    ],
)
def test_a_clip_that_cannot_act_is_pointed_out(tables, warned):
    assert warnings_of({"task": Bandit, **tables}) == ["cannot act"] * warned


def test_a_saved_config_does_not_count_as_setting_a_clip():
    config = alignrl.configure("toy", algorithm={"epochs": 1}, iterations=1)
    assert config.tables()["objective"]["clip"] == 0.2
    assert warnings_of(config.tables()) == []


def test_a_long_noisy_plateau_is_seldom_taken_for_a_fall():
    said = []
    with alignrl.Setup(alignrl.configure(task=Bandit)).started() as run:
        run.say = lambda text, once: said.append(number)
        for number, rewards in enumerate(np.random.default_rng(0).normal(size=(100, 500))):  # noqa: B007
            monitor = Monitor(run, run.algorithm)
            for iteration, reward in enumerate(rewards, 1):
                monitor._watch_reward(iteration, reward)
    assert len(set(said)) <= 5


def test_the_options_of_a_least_squares_value_are_told_apart():
    assert warnings_of(tiny.tables(value={"clip": 0.2})) == []
    assert warnings_of(tiny.tables(value={"learning_rate": 1e-3})) == ["cannot act"]
    assert warnings_of(tiny.tables(value={"name": "critic", "learning_rate": 1e-3})) == []
