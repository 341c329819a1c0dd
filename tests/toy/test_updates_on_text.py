"""The KL as a loss and the trust region, against what listing every completion gives."""

import pytest
import torch
from torch.testing import assert_close

import alignrl
from alignrl import Rollout
from alignrl_policy_gradient import TrustRegion
from alignrl_text import as_batch
from tests.toy.test_toy import started


class Zero(alignrl.Advantage):
    def estimate(self, batch):
        return torch.zeros_like(batch.rewards)


def weights(run):
    return torch.cat([weight.detach().flatten() for weight in run.task.parameters()])


def test_kl_as_a_loss_has_the_expected_gradient_of_the_kl_at_the_visited_states(monkeypatch):
    loop = {"kl_in": "loss", "kl_coef": 0.5, "epochs": 1, "whiten": False, "aggregation": "fixed-length"}
    with started(advantage=Zero, algorithm=loop, task={"max_new_tokens": 2}) as run:
        task, algorithm, everything = run.task, run.algorithm, run.task.everything
        with torch.no_grad():
            for weight in task.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
        chances = task.current_logprobs().exp().flatten().float() / 2
        batch = as_batch(task.episodes, 1.0, run.device)
        batch.scores = torch.zeros(batch.mask.shape)

        # One batch holds every completion once, and weighing each row by its chance gives the expectation.
        estimate, found = algorithm.estimate, []

        def weighted(batch, means):
            estimate(batch, means)
            batch.loss_weight = batch.mask * chances[:, None] * len(batch)

        def record(loss):
            found.extend(weight.grad.clone() for weight in task.parameters())
            return 0.0

        monkeypatch.setattr(task, "collect", lambda *_: Rollout(batch))
        monkeypatch.setattr(algorithm, "estimate", weighted)
        monkeypatch.setattr(algorithm.optimizer, "step", record)
        algorithm.iterate(1)

        now, start = (
            model.distributions(everything) for model in (task.policy.network, task.policy.frozen_copies()[0])
        )
        kl = everything.spread((now.exp() * (now - start)).sum(-1)).sum(1)
        expected = torch.autograd.grad(0.5 * chances @ kl, task.parameters())
    assert max(gradient.abs().max() for gradient in expected) > 0.05
    assert_close(found, list(expected), atol=1e-5, rtol=1e-3)


def test_trpo_with_zero_advantages_leaves_the_policy_unchanged():
    with started(algorithm="trpo", advantage=Zero) as run:
        before = weights(run)
        assert run.algorithm.iterate(1).metrics["step_fraction"] == 0
        assert torch.equal(before, weights(run))


def test_a_failed_line_search_leaves_the_policy_unchanged():
    class Overshoots(TrustRegion):
        name = "overshoots"

        def _search(self, step, move):
            return super()._search(step, 30 * move)

    with started(algorithm="trpo", objective=Overshoots(search_steps=2)) as run:
        before = weights(run)
        assert run.algorithm.iterate(1).metrics["step_fraction"] == 0
        assert torch.equal(before, weights(run))


def assert_steps_stay_within_the_limit(run, iterations, monkeypatch):
    """The KL is measured apart from TRPO's own, by the model's plain forward pass on one row at a time."""
    batches, collect = [], run.task.collect
    monkeypatch.setattr(run.task, "collect", lambda *arguments: batches.append(collect(*arguments)) or batches[-1])
    model = run.task.policy.network.model

    @torch.no_grad()
    def distributions(state, batch):
        rows = []
        for prompt, actions, length in zip(batch.observations, batch.actions, batch.lengths, strict=True):
            ids = torch.cat([prompt[prompt >= 0], actions[:length]])[None]
            rows.append(torch.func.functional_call(plain, state, ids, tie_weights=False).logits[0, -length - 1 : -1])
        return torch.cat(rows).double().log_softmax(-1)

    plain = run.task.policy.load().eval()
    for iteration in range(1, iterations + 1):
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        metrics = run.algorithm.iterate(iteration).metrics
        old, new = (distributions(state, batches[-1].batch) for state in (before, model.state_dict()))
        kl = float((old.exp() * (old - new)).sum(-1).mean())
        assert metrics["improvement"] > 0 and 0 < kl <= run.objective.max_kl * (1 + 1e-3)
        assert kl == pytest.approx(metrics["trust_kl"], rel=1e-2)


@pytest.mark.parametrize("max_kl", [0.001, 0.1])
def test_every_step_of_trpo_is_within_its_limit(max_kl, monkeypatch):
    with started(algorithm={"name": "trpo", "batch_size": 32}, objective={"max_kl": max_kl}) as run:
        assert_steps_stay_within_the_limit(run, 3, monkeypatch)


@pytest.mark.real_model
def test_trpo_trains_a_pretrained_model(monkeypatch):
    def commas(prompts, completions, **columns):
        return [text.count(",") + text.count(".") for text in completions]

    changes = {"algorithm": {"name": "trpo", "batch_size": 32}, "objective": {"cg_steps": 4, "max_kl": 0.05}}
    config = alignrl.configure("sentiment", reward=commas, task={"max_new_tokens": 8}, device="cpu", **changes)
    with alignrl.Setup(config).started() as run:
        before = run.task.evaluate()["reward"]
        assert_steps_stay_within_the_limit(run, 8, monkeypatch)
        after = run.task.evaluate()["reward"]
    assert after > before + 0.2
