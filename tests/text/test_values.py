"""The head and the separate critic."""

import statistics

import pytest
import torch
from torch.testing import assert_close

import alignrl
from alignrl import Need
from alignrl_policy_gradient import predict_values
from alignrl_text import Sequences, ValueHead
from tests.text import tiny


def mostly_the_prompt(prompts, completion_ids):
    worths = [100 + 10 * tiny.PROMPTS.index(prompt) for prompt in prompts]
    return [worth + odd for worth, odd in zip(worths, tiny.odd_words(None, None, completion_ids), strict=True)]


class OwnNetwork(alignrl.Value):
    reads = Need.HIDDEN

    def network(self, run, outputs):
        return torch.nn.Linear(run.task.feature_size(self.reads), outputs)


class OwnLoss(ValueHead):
    def loss(self, predicted, batch):
        return (predicted - batch.targets).abs()


@pytest.mark.parametrize("value", ["head", "critic"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_at_the_defaults_a_value_explains_what_the_prompt_gives_away(value, architecture):
    tables = tiny.tables(tiny.model(architecture), reward=mostly_the_prompt, value=value) | {"algorithm": "ppo"}
    with alignrl.Setup(alignrl.configure(tables)).started() as run:
        lines = [run.algorithm.iterate(iteration).metrics for iteration in range(1, 21)]
        batch = run.task.collect(21, 256, 1).batch
        predicted = run.algorithm.critic.predict(batch, None).detach()[batch.mask]
    assert lines[0]["explained_variance"] == pytest.approx(0, abs=1e-6)
    assert statistics.fmean(line["explained_variance"] for line in lines[-5:]) > 0.7
    returns = batch.scores.sum(1, keepdim=True).expand_as(batch.mask)[batch.mask]
    assert (predicted - returns).square().mean() < 0.3 * returns.var()


@pytest.mark.parametrize("value", ["head", {"name": "head", "fit": "gradient"}, OwnNetwork, OwnLoss])
@pytest.mark.parametrize("asked", [False, True])
def test_the_values_loss_moves_the_policy_only_when_asked(value, asked):
    class Still(alignrl.Objective):
        def loss(self, batch, policy):
            return 0 * policy.logprobs

    options = {"value_trains_policy": True} if asked else {}
    with tiny.started(value=value, objective=Still, algorithm=options, reward=mostly_the_prompt) as run:
        policy, own = ([one.clone() for one in part] for part in (run.task.parameters(), run.value.state().values()))
        for iteration in (1, 2, 3):
            run.algorithm.iterate(iteration)
        assert any(not torch.equal(*pair) for pair in zip(policy, run.task.parameters(), strict=True)) == asked
        assert any(not torch.equal(*pair) for pair in zip(own, run.value.state().values(), strict=True))


def test_the_separate_critic_trains_its_own_layers():
    with tiny.started(value="critic", reward=mostly_the_prompt) as run:
        for iteration in (1, 2):
            run.algorithm.iterate(iteration)
        assert not torch.equal(
            run.value.trunk.model.h[0].mlp.c_fc.weight, tiny.model().transformer.h[0].mlp.c_fc.weight
        )


@pytest.mark.parametrize("as_object", [False, True])
def test_a_critic_from_a_reward_model_starts_with_that_models_scores(tmp_path, as_object):
    judge = tiny.classifier("llama", seed=1, labels=("score",))
    with tiny.started(value={"name": "critic", "model": judge if as_object else tiny.save(tmp_path, judge)}) as run:
        found = run.value.predict(Sequences([[5, 6]], [[7, 8, 9]]))[0]
        assert run.algorithm.iterate(1).metrics["value_loss"] > 0
    expected = torch.cat([judge(torch.tensor([[5, 6, 7, 8][:end]])).logits[0] for end in (2, 3, 4)])
    assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_value_coef_of_zero_leaves_the_value_unfitted():
    with tiny.started(algorithm={"value_coef": 0}, reward=mostly_the_prompt) as run:
        lines = [run.algorithm.iterate(iteration).metrics for iteration in (1, 2, 3)]
    assert [line["explained_variance"] for line in lines] == pytest.approx([0, 0, 0], abs=1e-6)


def test_a_subclasss_own_layers_are_used():
    class Deeper(ValueHead):
        def network(self, run, outputs):
            return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), super().network(run, outputs))

    with tiny.started(value=Deeper) as run:
        first = run.value.module[0].weight.clone()
        for iteration in (1, 2):
            run.algorithm.iterate(iteration)
        assert not torch.equal(first, run.value.module[0].weight)


def test_a_network_that_does_not_end_in_a_linear_layer_keeps_its_units():
    class Bounded(OwnNetwork):
        def network(self, run, outputs):
            return torch.nn.Sequential(super().network(run, outputs), torch.nn.Sigmoid())

    with tiny.started(value=Bounded) as run:
        run.algorithm.iterate(1)
        batch = run.task.collect(2, 4, 1).batch
        assert_close(run.algorithm.critic.predict(batch, None), predict_values(run, batch, None))


@pytest.mark.parametrize(
    "value", [OwnNetwork, {"name": "head", "fit": "gradient"}, {"name": "critic", "fit": "gradient"}]
)
def test_an_outlier_moves_the_scale_and_not_the_predictions(value):
    with tiny.started(value=value, reward=mostly_the_prompt) as run:
        run.algorithm.iterate(1)
        critic, batch = run.algorithm.critic, run.task.collect(2, 8, 1).batch
        before, scale = critic.predict(batch, None), critic.scale
        critic.rescale(batch.replace(targets=batch.scores - 1e3 * batch.last_step))
        assert critic.scale > 10 * scale
        assert_close(critic.predict(batch, None), before, atol=1e-3, rtol=0)


def test_a_long_row_is_fitted_from_a_few_steps_that_keep_its_weight():
    with tiny.started() as run:
        batch = alignrl.Batch(mask=torch.arange(640) < torch.tensor([[640], [5]]))
        design = run.value.design(torch.randn(2, 640, 16), batch)
    assert design.steps.sum(1).tolist() == [32, 5] and design.weights.sum() == 645
