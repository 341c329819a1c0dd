"""Episodes of several turns, against the model's own forward pass on what it saw at each turn."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from alignrl import Batch, Rollout
from alignrl_text import Episode, Turn, as_batch
from tests.text import tiny

CPU = torch.device("cpu")
ids = st.lists(st.integers(0, 31), min_size=1, max_size=4)
later_turns = st.builds(Turn, ids, ids, new_context=st.booleans()) | st.builds(Turn, st.just([]), ids)
conversations = st.tuples(st.builds(Turn, st.just([5, 6]) | ids, ids), st.lists(later_turns, max_size=3)).map(
    lambda turns: Episode({}, 0, (turns[0], *turns[1]))
)
EPISODES = [
    Episode({}, 0, (Turn([5, 6], [7, 8], reward=1.0), Turn([9], [10]), Turn([5, 11], [12, 0], (), 2.0, True))),
    Episode({}, 1, (Turn([5, 6], [13], reward=-1.0),)),
    Episode({}, 2, (Turn([14], [15]), Turn([16, 17, 18], [19, 20], reward=0.5))),
]


def own_logprobs(network, episode):
    """With gradients."""
    seen, logprobs = [], []
    for turn in episode.turns:
        seen = [*([] if turn.new_context else seen), *turn.observation_ids]
        logprobs.append(tiny.own_logprobs.__wrapped__(network, seen, list(turn.action_ids)))
        seen += turn.action_ids
    return torch.cat(logprobs)


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma2", "mamba"])
def scorer(request):
    network = tiny.model(request.param)
    with tiny.started(network, task={"max_new_tokens": 32, "micro_batch_tokens": 24}) as run:
        yield network, run.task


@settings(max_examples=25)
@given(first=st.lists(conversations, min_size=1, max_size=3), second=st.lists(conversations, max_size=3))
def test_each_turn_is_scored_after_all_that_the_model_saw(scorer, first, second):
    network, task = scorer
    episodes, batch = first + second, Batch.join([as_batch(first, 1.0, CPU), as_batch(second, 1.0, CPU)])
    parts = task.micro_batches(batch)
    assert sorted(torch.cat(parts).tolist()) == list(range(len(episodes)))
    for rows in parts:
        expected = torch.zeros(len(rows), batch.mask.shape[1])
        for at, row in enumerate(rows):
            expected[at, : episodes[row].length] = own_logprobs(network, episodes[row]).detach()
        assert_close(task.score(batch[rows], set()).logprobs, expected, atol=1e-4, rtol=0)
        assert_close(task.reference_logprobs(batch[rows]), expected, atol=1e-4, rtol=0)


def test_only_the_models_own_tokens_have_a_gradient(scorer):
    network, task = scorer
    found = torch.autograd.grad(task.score(as_batch(EPISODES, 1.0, CPU), set()).logprobs.sum(), task.parameters())
    total = sum(own_logprobs(network, episode).sum() for episode in EPISODES)
    assert_close(found, torch.autograd.grad(total, list(network.parameters())), atol=1e-4, rtol=1e-4)


def test_a_batchs_steps_are_the_models_own_tokens_and_each_turn_is_paid_at_its_end():
    batch = as_batch(EPISODES, 1.0, CPU)
    assert batch.actions[batch.mask].tolist() == [7, 8, 10, 12, 0, 13, 15, 19, 20]
    assert batch.turn[batch.mask].tolist() == [0, 0, 1, 2, 2, 0, 0, 1, 1]
    assert batch.scores.tolist() == [[0, 1, 0, 0, 2], [-1, 0, 0, 0, 0], [0, 0, 0.5, 0, 0]]


@pytest.mark.parametrize("value", ["head", "critic"])
def test_ppo_trains_on_episodes_of_several_turns(value, monkeypatch):
    with tiny.started(value=value, algorithm={"learning_rate": 1e-3}) as run:
        batch = as_batch(EPISODES, 1.0, CPU)
        monkeypatch.setattr(run.task, "collect", lambda *_: Rollout(batch))
        run.algorithm.iterate(1)
        change = (run.task.score(batch, set()).logprobs - batch.logprobs).sum(1)
    assert change[0] > 0 > change[1]
