"""The parts of a GPU's fast path that can run on a CPU. `tests/device` runs the real kernels."""

import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from alignrl_text import Sequences
from alignrl_text.model import decoders
from alignrl_text.model.fast import layout, ragged
from alignrl_text.model.fast.fused import fuse_lora, fused_rms_norm
from alignrl_text.sampling.sampler import Sampler
from tests.text import tiny


def plain_kernel(query, key, value, spans, scale, mask):
    """What CUDA's kernel computes, one text at a time."""
    results, key_starts = [], spans.key_starts.tolist()
    counts = spans.key_starts.diff() if spans.key_counts is None else spans.key_counts
    for (first, last), start, count in zip(pairwise(spans.query_starts), key_starts, counts.tolist(), strict=False):
        assert last - first <= spans.most_queries and count <= spans.most_keys
        scores = scale * torch.einsum("qhw,khw->hqk", query[first:last], key[start : start + count])
        if mask == ragged.CAUSAL_FROM_THE_END:
            scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1 + count - scores.shape[1])
        results.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), value[start : start + count]))
    return torch.cat(results)


@pytest.mark.parametrize(
    ("kernel", "is_right"),
    [
        (plain_kernel, True),
        (lambda query, key, value, spans, scale, mask: plain_kernel(query, key, value, spans, scale, 0), False),
        (lambda query, key, *rest: plain_kernel(query, key.detach() + 0 * key, *rest), False),
        (ragged._efficient, False),  # a CPU has none
    ],
    ids=["right", "unmasked", "wrong gradient", "missing"],
)
def test_a_kernel_is_used_only_if_its_results_and_gradients_are_right(kernel, is_right, monkeypatch):
    monkeypatch.setattr(ragged, "_efficient", kernel)
    with torch.no_grad():
        assert ragged.kernels_are_right.__wrapped__(torch.device("cpu")) == is_right


@pytest.fixture(scope="module")
def ragged_run():
    network = tiny.model("llama", num_attention_heads=6, num_key_value_heads=2, hidden_size=24)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ragged, "_efficient", plain_kernel)
        patch.setattr(decoders, "PROMPT_PASS_TOKENS", 12)
        patch.setattr(decoders.FlatDecoder, "is_worth_dropping", lambda self, going, rows: going < rows)
        for module in (layout, decoders):
            patch.setattr(module, "has_ragged_attention", lambda device: True)
        with tiny.started(network) as run:
            assert run.task.policy.shortcuts_off == {}
            yield network, run.task.policy


@given(data=st.data())
def test_the_flat_cache_and_ragged_rows_give_the_models_own_logprobs(ragged_run, data):
    network, policy = ragged_run
    distinct = data.draw(st.lists(st.lists(st.integers(5, 7), min_size=1, max_size=6), min_size=1, max_size=4))
    prompts = data.draw(st.lists(st.sampled_from(distinct), min_size=1, max_size=8))
    steps, generator = data.draw(st.integers(1, 20)), torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    samples = Sampler(policy.network, {0, 1}, 100).sample(prompts, torch.rand(len(prompts), steps, generator=generator))
    scored = policy.score(Sequences(prompts, [sample.ids for sample in samples])).logprobs
    for prompt, sample, row in zip(prompts, samples, scored, strict=True):
        assert not {0, 1} & set(sample.ids[:-1]) and (sample.ids[-1] in {0, 1} or len(sample.ids) == steps)
        expected = tiny.own_logprobs(network, prompt, sample.ids)
        assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)
        assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm])
def test_a_fused_norm_gives_the_layers_own_result_as_it_trains(kind):
    layer, states = kind(8), torch.linspace(-3, 5, 48).view(2, 3, 8)
    fused = fused_rms_norm(layer)
    layer.weight.data += torch.linspace(0, 1, 8)
    assert_close(fused(states), layer(states))


def test_a_norm_that_computes_something_else_is_not_fused():
    class CentredRMSNorm(LlamaRMSNorm):
        def forward(self, states):
            return super().forward(states - states.mean(-1, keepdim=True))

    assert fused_rms_norm(CentredRMSNorm(8)) is None


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_dropout": 0.5}])
def test_fused_lora_gives_pefts_logits_and_gradients(architecture, options):
    options = options | {"init_lora_weights": False, "fan_in_fan_out": architecture == "gpt2"}
    plain = get_peft_model(tiny.model(architecture), LoraConfig(r=2, target_modules="all-linear", **options)).eval()
    fused, ids = copy.deepcopy(plain), torch.tensor([[5, 6, 7], [9, 8, 7]])
    fuse_lora(fused)
    results = []
    for model in (fused, plain):
        logits = model(ids).logits
        logits.square().mean().backward()
        with model.disable_adapter():
            results.append([logits, model(ids).logits, *(weight.grad for weight in model.parameters())])
    assert_close(*results, atol=1e-4, rtol=1e-4)
