"""What a resume may change takes effect."""

import copy

import pytest
import torch

import alignrl
from tests.gym.envs import started
from tests.policy_gradient.test_collect import TASKS
from tests.runs import assert_same_run, weights


def train(folder, iterations=2, task="mdp", **options):
    source = {
        "task": TASKS[task],
        "algorithm": {"name": "ppo", "batch_size": 32, "epochs": 2, "minibatches": 1} | options,
    }
    return alignrl.train(source, iterations=iterations, device="cpu", out=folder, quiet=True)


def resume(run, iterations=3, value=None, **options):
    changes = {"algorithm": options} | ({"value": value} if value else {})
    return alignrl.resume(run.path, iterations=iterations, quiet=True, **changes)


def test_a_new_learning_rate_and_schedule_apply(tmp_path):
    run = train(tmp_path / "run")
    before = copy.deepcopy(weights(run))
    torch.testing.assert_close(weights(resume(run, learning_rate=0)), before, atol=0, rtol=0)
    rates = [line["learning_rate"] for line in resume(run, 4, learning_rate=0.4, schedule="linear").metrics]
    assert rates == pytest.approx([0.05, 0.05, 0, 0.4 * (1 - 3 / 4)])


def test_a_new_learning_rate_of_the_value_applies(tmp_path):
    """The policy learns from advantages that were estimated before the change, so only the value differs."""
    same, changed = (resume(train(tmp_path / str(rate)), value={"learning_rate": rate}).metrics for rate in (0.2, 2.0))
    assert same[1]["value_loss"] == changed[1]["value_loss"]
    assert same[2]["policy_loss"] == changed[2]["policy_loss"]
    assert same[2]["value_loss"] != pytest.approx(changed[2]["value_loss"], rel=0.01)


@pytest.mark.parametrize(
    ("first", "change", "price"),
    [
        ({"kl_coef": 0.1}, {"kl_coef": 0.3}, 0.3),
        ({"kl_coef": 0.1, "kl_target": 1e3}, {"kl_coef": 0.3}, 0.3),
        ({"kl_coef": 0.1, "kl_target": 1e3}, {"kl_target": "none"}, 0.1),
        ({"kl_coef": 0.1, "kl_target": 1e3}, {"kl_target": 1e4}, 0.1 * 0.98**2),
        ({"kl_coef": "none", "kl_target": 1e3}, {"kl_coef": 0.05}, 0.05),
    ],
)
def test_the_price_of_the_kl_follows_the_options(tmp_path, first, change, price):
    assert resume(train(tmp_path / "run", **first), **change).metrics[-1]["kl_coef"] == pytest.approx(price)


def test_a_relative_price_and_a_new_target_and_rate_apply(tmp_path):
    run = train(tmp_path / "run", kl_coef="none", kl_relative=0.05, batch_size=4096)
    prices = [line["kl_coef"] for line in resume(run, 4, kl_relative=0.15, kl_target=1e3, kl_adapt_rate=0.5).metrics]
    assert prices[2:] == pytest.approx([3 * prices[1], 3 * prices[1] * 0.9])


def test_a_new_stop_kl_applies(tmp_path):
    assert [line["updates"] for line in resume(train(tmp_path / "run"), stop_kl=1e-9).metrics] == [2, 2, 1]


@pytest.mark.parametrize("task", TASKS)
def test_the_kl_can_be_switched_on_and_off(tmp_path, task):
    """A price too small to matter gives the KL to the true starting policy."""
    expected = train(tmp_path / "measured", 3, task, kl_coef=1e-30).metrics[-1]["kl"]
    run = resume(resume(train(tmp_path / "run", 2, task, kl_coef=0), kl_coef=0.5), 4, kl_coef=0)
    assert [line["kl"] for line in run.metrics] == [None, None, pytest.approx(expected, rel=1e-2), None]
    assert run.metrics[2]["kl_coef"] == 0.5 and expected != 0


def test_an_adapted_price_survives_a_resume_that_changes_nothing(tmp_path):
    options = {"kl_coef": 0.1, "kl_target": 1e3}
    assert_same_run(resume(train(tmp_path / "resumed", **options)), train(tmp_path / "unbroken", 3, **options))


def test_a_state_that_does_not_record_where_the_price_began_says_so():
    said = []
    with started(
        {"task": TASKS["mdp"], "algorithm": {"name": "ppo", "kl_coef": 0.3, "kl_target": 1}}, said.append
    ) as run:
        run.algorithm.scale.load_state({"beta": 0.07})
        assert run.algorithm.scale.kl_price == 0.07 and "goes on from its saved value, 0.07" in said[-1]


def test_other_options_of_the_loop_stay_fixed(tmp_path):
    with pytest.raises(alignrl.UserError, match="batch_size"):
        resume(train(tmp_path / "run"), batch_size=64)
