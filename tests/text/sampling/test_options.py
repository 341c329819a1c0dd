"""Stop strings, the system prompt, and truncated sampling against transformers' own."""

import pytest
import torch
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

import alignrl
from alignrl import Need, UserError
from alignrl_text import Sequences
from tests.text import tiny
from tests.text.sampling.test_sampling import assert_frequencies, only
from tests.text.supervised.test_stages import first_loss, logprob, train, turns
from tests.text.tiny import ASSISTANT, EOS, USER

OPENS_SYSTEM_WITH_W30 = tiny.TEMPLATE.replace(
    "<{{ m.role }}>", "{{ 'w30' if m.role == 'system' else '<' + m.role + '>' }}"
)
SYSTEM = {"tokenizer": tiny.tokenizer(template=OPENS_SYSTEM_WITH_W30), "system": "w20"}
TRUNCATIONS = [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 6, "top_p": 0.7, "temperature": 0.7}]


def completed(network, **task):
    """The ids, the text that a reward gets and whether it finished, for each of some completions."""
    texts = []
    task = {"data": ["w7"], "max_new_tokens": 8} | task
    with tiny.started(network, task=task, reward=lambda completions: texts.extend(completions) or [0] * 64) as run:
        batch = run.task.collect(1, 64, 1).batch
    return list(zip(Sequences.of(batch).completions, texts, batch.finished.tolist(), strict=True))


@pytest.mark.parametrize("stop", ["w6", ["w5 w6 w5"], ["w6 w6", "5 w5 w"], ["w7 w5"]], ids=str)
def test_a_completion_is_the_unstopped_one_up_to_its_first_stop_string(stop):
    strings, expected = [stop] if isinstance(stop, str) else stop, []
    for ids, text, _ in completed(only(5, 6)):
        end = min((text.index(one) + len(one) for one in strings if one in text), default=None)
        expected.append((ids[: len(text[:end].split())], text[:end], end is not None))
    assert completed(only(5, 6), stop=stop) == expected
    assert any(finished for _, _, finished in expected) == (stop != ["w7 w5"])  # the prompt is not searched


def test_the_exported_policy_stops_and_truncates_as_the_run_did(tmp_path):
    network = tiny.with_logits([0.1 * (token == 6) for token in range(32)])
    run = tiny.train(tmp_path, network, task={"stop": "w6 w6", "top_k": 1}, algorithm={"learning_rate": 0})
    assert run.policy.generate(["w5"] * 4) == [" w6 w6"] * 4


def test_an_empty_stop_string_is_refused():
    with pytest.raises(UserError, match=r"task\.stop"):
        alignrl.configure(**tiny.tables(task={"stop": [""]}))


def test_the_system_prompt_opens_every_row_that_has_none_and_stays_with_the_policy(tmp_path):
    rows = [{"prompt": turns("w5")}, {"prompt": [{"role": "system", "content": "w21"}, *turns("w6")]}]
    run = tiny.train(tmp_path, task=SYSTEM | {"data": rows}, algorithm={"batch_size": 2, "learning_rate": 0})
    opened = [30, 20, EOS, USER, 5, EOS, ASSISTANT]
    assert {tuple(sample["prompt_ids"]) for sample in run.samples} == {
        tuple(opened),
        (30, 21, EOS, USER, 6, EOS, ASSISTANT),
    }
    read = []
    run.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].flatten()))
    run.policy.act("w5", max_new_tokens=1)
    assert read[0].tolist() == opened


def test_the_supervised_stages_read_the_system_prompt(tmp_path):
    opened = [30, 20, EOS, USER, 5, EOS, ASSISTANT]
    found = first_loss("sft", [{"prompt": "w5", "completion": "w6"}], task=SYSTEM)
    assert found == pytest.approx(-logprob(tiny.model(), opened, [6, EOS]) / 2, abs=1e-5)
    scorer = train(tmp_path, "reward-model", task=SYSTEM, iterations=1).policy
    assert scorer.encode(["w5"], ["w6"]) == [[*opened, 6, EOS]]


def test_a_system_prompt_needs_a_chat_template():
    with pytest.raises(UserError, match=r"task\.system needs a chat template"):
        tiny.started(task={"system": "w20"}).__enter__()


def truncated(logits, temperature=1.0, top_k=None, top_p=1.0):
    logits = TopKLogitsWarper(top_k or logits.shape[1])(None, logits / temperature)
    return TopPLogitsWarper(top_p)(None, logits).log_softmax(-1)


@pytest.mark.parametrize(
    ("vocabulary", "options"), [*((32, one) for one in TRUNCATIONS), (1000, {"top_p": 0.9})], ids=str
)
def test_tokens_are_drawn_from_the_truncated_distribution(vocabulary, options):
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0))
    task = {"tokenizer": tiny.tokenizer(vocabulary), "max_new_tokens": 1} | options
    with tiny.started(tiny.with_logits(logits[0]), task=task) as run:
        batch = run.task.collect(1, 4000, 1).batch
    tokens, expected = batch.actions[:, 0], truncated(logits, **options)[0]
    assert_frequencies(tokens, expected.exp())
    assert_close(batch.sampler_logprobs[:, 0], expected[tokens], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("options", TRUNCATIONS, ids=str)
def test_the_scored_policy_and_its_gradient_are_the_truncated_ones(architecture, options):
    network = tiny.model(architecture)
    with tiny.started(network, task=options) as run:
        batch = run.task.collect(1, 8, 1).batch
        scores, reference = run.task.score(batch, {Need.ENTROPY}), run.task.reference_logprobs(batch)
        gradient = torch.autograd.grad((scores.logprobs + scores.entropy).sum(), run.task.parameters())
    text = Sequences.of(batch)
    pairs = zip(text.prompts, text.completions, strict=True)
    logits = [network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] for prompt, ids in pairs]
    policy = torch.distributions.Categorical(logits=truncated(torch.cat(logits), **options))
    expected = policy.log_prob(batch.actions[batch.mask])
    for found in (scores.logprobs, reference, batch.sampler_logprobs):
        assert_close(found[batch.mask], expected, atol=1e-4, rtol=0)
    assert_close(scores.entropy[batch.mask], policy.entropy(), atol=1e-4, rtol=0)
    total = (expected + policy.entropy()).sum()
    assert_close(gradient, torch.autograd.grad(total, list(network.parameters())), atol=1e-3, rtol=1e-3)


def test_a_token_that_has_fallen_into_the_tail_is_scored_with_the_rest():
    with tiny.started(tiny.with_logits([-9.0] * 29 + [0.0, 1.0, 2.0]), task={"top_k": 2}) as run:
        found = run.task.score(tiny.batch_of([[5], [5]], [[29], [30]]), set()).logprobs[:, 0]
    assert_close(found, torch.stack([torch.arange(size).float().log_softmax(0)[0] for size in (3, 2)]))


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "trpo"])
def test_a_truncated_policy_learns(tmp_path, algorithm):
    changes = {"name": algorithm, "batch_size": 32}
    task = {"top_p": 0.8, "eval_samples": 64}
    run = tiny.train(tmp_path, iterations=12, task=task, algorithm=changes)
    assert run.summary["reward"] > run.summary["before"]["reward"] + 0.5
    assert max(line["sampler_kl"] for line in run.metrics) < 1e-6
