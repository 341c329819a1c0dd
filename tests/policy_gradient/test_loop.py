"""The on-policy loop's arithmetic, against closed forms."""

import math
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import alignrl
from alignrl import Batch, Current, Need, Processes, RunError, Scores, UserError
from alignrl_policy_gradient import GAE, PPOClip, whiten
from alignrl_policy_gradient.kl import kl_loss
from tests.bandit import Bandit, Constant

NAN = math.nan


def row(mask, gamma=1.0, **fields):
    fields = {name: torch.tensor([values]) for name, values in fields.items()}
    return Batch(mask=torch.tensor([mask]).bool(), gamma=gamma, **fields)


@contextmanager
def started(task=Bandit, **tables):
    with alignrl.Setup(alignrl.configure(task=task, **tables)).started() as run:
        yield run


class Raw(alignrl.Advantage):
    def estimate(self, batch):
        return batch.rewards


class GradientProbe(alignrl.Objective):
    """Each step's loss has the gradient `advantage` on the first arm's logit. Records the whole gradient."""

    def loss(self, batch, policy):
        return 1.5 * policy.logprobs * batch.advantages  # d log p(0) / d logit 0 is 2/3 at the start

    def step(self, step):
        self.found = step.gradient()
        return {}


class Uneven(Bandit):
    """Rows of 1 and 9 steps, worth 1 and 0 a step, with NaN under the mask."""

    def collect(self, iteration, batch_size, group_size):
        mask = torch.arange(9) < torch.tensor([[1], [9]])
        scores = torch.tensor([[1.0] + [NAN] * 8, [0.0] * 9])
        fields = {"observations": torch.ones(2, 9, 1), "actions": torch.zeros(2, 9).long(), "scores": scores}
        return alignrl.Rollout(Batch(mask=mask, finished=torch.tensor([True, False]), **fields))


@pytest.mark.parametrize("hidden", [100.0, NAN])
def test_gae_ignores_what_lies_under_the_mask(hidden):
    batch = row([1, 1, 0], rewards=[0.0, 1.0, 0 * hidden], values=[0.0, 0.0, hidden])
    assert_close(GAE(lam=0.95).estimate(batch), torch.tensor([[0.95, 1.0, 0.0]]))


@given(
    steps=st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=20),
    gamma=st.floats(0, 1),
    lam=st.floats(0, 1),
    terminated=st.booleans(),
)
def test_gae_is_the_weighted_mean_of_n_step_returns(steps, gamma, lam, terminated):
    rewards, values = map(list, zip(*steps, strict=True))
    later = [*values, 0.0 if terminated else 3.0]

    def n_step(t, n):
        return sum(gamma**k * rewards[t + k] for k in range(n)) + gamma**n * later[t + n]

    expected = []
    for t in range(len(steps)):
        left = len(steps) - t
        mean = sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, left)) + lam ** (left - 1) * n_step(
            t, left
        )
        expected.append(mean - values[t])
    fields = {"rewards": [*rewards, NAN], "values": [*values, NAN], "terminated": terminated, "bootstrap": 3.0}
    found = GAE(lam=lam).estimate(row([1] * len(steps) + [0], gamma, **fields))
    assert_close(found, torch.tensor([[*expected, 0.0]]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows_at_once", [None, 1])
@pytest.mark.parametrize(
    ("aggregation", "mean"), [("token-mean", 0.1), ("sequence-mean", 0.5), ("fixed-length", 1 / 18)]
)
def test_micro_batches_give_the_single_batchs_mean_and_gradient(rows_at_once, aggregation, mean):
    algorithm = {"whiten": False, "aggregation": aggregation}
    with started(Uneven(rows_at_once=rows_at_once), advantage=Raw, objective=GradientProbe, algorithm=algorithm) as run:
        run.algorithm.iterate(1)
        assert_close(run.objective.found, mean * torch.tensor([1.0, -0.5, -0.5]))


@pytest.mark.parametrize("values", [[7.0], [0.1, 0.1, 0.1]])
def test_whitening_equal_values_gives_exactly_zero(values):
    batch = row([1] * len(values) + [0], advantages=[*values, NAN])
    assert not whiten(batch.advantages, batch.mask, Processes()).any()


def test_whitening_gives_zero_mean_and_unit_variance():
    batch = row([1, 1, 0], advantages=[1001.0, 1003.0, 5.0])
    assert_close(whiten(batch.advantages, batch.mask, Processes()), torch.tensor([[-1.0, 1.0, 0.0]]))


@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize("hidden", [100.0, NAN])
def test_a_huge_log_ratio_leaves_loss_and_gradient_finite(advantage, hidden):
    batch = row([1, 1, 0], logprobs=[-100.0, 0.0, 0.0], ref_logprobs=[-100.0, 0.0, 0.0], advantages=[advantage] * 3)
    logprobs = torch.tensor([[0.0, -100.0, hidden]], requires_grad=True)
    policy = Current(batch, Scores(logprobs))
    loss = (PPOClip().loss(batch, policy)[0] + kl_loss(batch, policy)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.norm().isfinite() and logprobs.grad[0, 2] == 0


def test_ppo_clip_stops_pulling_only_where_the_ratio_has_gone_its_way():
    ratios, advantages = [1.5, 0.5, 1.5, 0.5, 1.1], [1.0, 1.0, -1.0, -1.0, 2.0]
    batch = row([1] * 5, logprobs=[0.0] * 5, advantages=advantages)
    logprobs = torch.tensor([ratios]).log().requires_grad_()
    loss, diagnostics = PPOClip(clip=0.2).loss(batch, Current(batch, Scores(logprobs)))
    loss.sum().backward()
    assert_close(loss, torch.tensor([[-1.2, -0.5, 1.5, 0.8, -2.2]]))
    assert_close(logprobs.grad, torch.tensor([[0.0, -0.5, 1.5, 0.0, -2.2]]))
    assert diagnostics["clip_fraction"].tolist() == [[True, False, False, True, False]]


def test_value_clipping_stops_pulling_a_prediction_that_has_moved_enough():
    predicted = torch.tensor([[0.5, -0.5, 0.1]], requires_grad=True)
    loss = Constant(clip=0.2).loss(predicted, row([1] * 3, values=[0.0] * 3, targets=[1.0] * 3))
    loss.sum().backward()
    assert_close(loss, 0.5 * torch.tensor([[0.8, 1.5, 0.9]]) ** 2)
    assert_close(predicted.grad, torch.tensor([[0.0, -1.5, -0.9]]))


@given(st.lists(st.floats(-2, 2), min_size=9, max_size=9))
def test_the_kl_loss_has_the_kls_mean_and_gradient(numbers):
    old, reference, logits = torch.tensor(numbers).view(3, 1, 3).unbind()
    new, old, reference = logits.requires_grad_().log_softmax(1), old.log_softmax(1), reference.log_softmax(1)
    batch = Batch(mask=torch.ones(1, 3).bool(), logprobs=old, ref_logprobs=reference)
    estimate, exact = (
        (old.exp() * kl_loss(batch, Current(batch, Scores(new)))).sum(),
        (new.exp() * (new - reference)).sum(),
    )
    assert_close(estimate, exact)
    assert_close(*(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (estimate, exact)))


@pytest.mark.parametrize("price", [{"kl_coef": 1.0}, {"entropy_coef": 1.0}])
def test_a_kl_penalty_or_an_entropy_bonus_leads_to_the_softmax_of_the_reward(tmp_path, price):
    algorithm = {"batch_size": 512, "schedule": "linear", "whiten": False} | price
    run = alignrl.train(task=Bandit(pulls=1), algorithm=algorithm, iterations=150, out=tmp_path, quiet=True)
    assert_close(torch.tensor(run.summary["policy"]), torch.arange(3.0).softmax(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("start", [0.3, 3.0])
def test_the_adaptive_coefficient_steers_the_kl_to_its_target(tmp_path, start):
    algorithm = {"batch_size": 512, "kl_coef": start, "kl_target": 0.25, "kl_adapt_rate": 0.2, "learning_rate": 0.05}
    run = alignrl.train(task=Bandit(pulls=1), algorithm=algorithm, iterations=200, out=tmp_path, quiet=True)
    assert sum(line["kl"] for line in run.metrics[-50:]) / 50 == pytest.approx(0.25, abs=0.03)


def test_updates_stop_once_the_policy_has_moved_too_far():
    with started(algorithm={"epochs": 10, "stop_kl": 1e-4}) as run:
        assert run.algorithm.iterate(1).metrics["updates"] == 1
        assert run.task.logits.abs().max().item() == pytest.approx(0.1, rel=1e-4)  # one step of Adam


def test_the_unfinished_penalty_falls_on_the_last_step_and_not_on_the_reported_reward():
    class Seen(Raw):
        def estimate(self, batch):
            self.rewards = batch.rewards
            return batch.rewards

    with started(Uneven, advantage=Seen, algorithm={"unfinished_penalty": 2}) as run:
        assert run.algorithm.iterate(1).metrics["reward"] == 0.5
        assert run.advantage.rewards.tolist() == [[1] + [0] * 8, [0] * 8 + [-2]]


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 1}, [0.5, 1, 0.75, 0.25]),
        ({"warmup": 9}, [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_learning_rate_schedules(tmp_path, options, factors):
    run = alignrl.train(task=Bandit, algorithm=options, out=tmp_path, quiet=True)
    assert [line["learning_rate"] / 0.1 for line in run.metrics] == pytest.approx(factors)


def test_each_groups_gradient_is_clipped_by_its_own_norm():
    policy, value = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    options = alignrl.OptimizerOptions(learning_rate=1, adam_epsilon=1, max_grad_norm=1)
    optimizer = alignrl.Optimizer(options, [([policy], None), ([value], 2.0)], alignrl.Setup(alignrl.configure("toy")))
    (policy @ torch.tensor([3.0, 4.0]) + value @ torch.tensor([0.0, 0.5])).backward()
    assert optimizer.step(0.0) == pytest.approx(5)
    # Adam's first step is -rate · g / (|g| + ε).
    assert_close([policy.data, value.data], [-torch.tensor([0.6 / 1.6, 0.8 / 1.8]), -torch.tensor([0, 2 * 0.5 / 1.5])])


def test_the_norm_of_a_large_gradient_is_exact():
    weight = torch.nn.Parameter(torch.zeros(4000, 1000))
    optimizer = alignrl.Optimizer(
        alignrl.OptimizerOptions(), [([weight], None)], alignrl.Setup(alignrl.configure("toy"))
    )
    weight.grad = torch.full_like(weight, 0.1)
    assert optimizer.step(0.0) == pytest.approx(0.1 * 2000, rel=1e-5)


@pytest.mark.parametrize("poison", [lambda x: x * NAN, lambda x: (x - x.detach()).sqrt(), lambda x: x + math.inf])
def test_nothing_non_finite_reaches_the_weights_and_three_in_a_row_stop_the_run(poison):
    class Poisoned(alignrl.Objective):
        def loss(self, batch, policy):
            return poison(policy.logprobs)

    with started(objective=Poisoned) as run:
        run.algorithm.iterate(1)
        run.algorithm.iterate(2)
        with pytest.raises(RunError, match="3 updates in a row"):
            run.algorithm.iterate(3)
        assert not run.task.logits.any()


def test_a_loss_that_would_broadcast_is_refused():
    class PerRow(alignrl.Objective):
        def loss(self, batch, policy):
            return policy.logprobs.sum(1, keepdim=True)

    with started(objective=PerRow) as run, pytest.raises(UserError, match=r"'PerRow' returned shape \[32, 1\]"):
        run.algorithm.iterate(1)


def test_reading_an_undeclared_field_names_the_need():
    class Curious(alignrl.Objective):
        def loss(self, batch, policy):
            return -policy.entropy

    class Declared(Curious):
        needs = {Need.ENTROPY}

    with started(objective=Curious) as run, pytest.raises(AttributeError, match=r"Need\.ENTROPY"):
        run.algorithm.iterate(1)
    with started(objective=Declared) as run:
        assert run.algorithm.iterate(1).metrics["policy_loss"] == pytest.approx(-math.log(3))
