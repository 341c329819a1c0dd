import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from alignrl import UserError, digest
from alignrl_text import ChatTemplate, Renderer
from alignrl_text.chat import lengths
from alignrl_text.data.digest import rows_digest
from alignrl_text.data.splits import split_rows
from tests.text import tiny
from tests.text.tiny import ASSISTANT, BOS, EOS, USER

LONG = " ".join(["w7"] * 60 + ["w8", "w9"])


def renderer_of(tokenizer):
    return Renderer(ChatTemplate(tokenizer), chat=tokenizer.chat_template is not None)


def rows_of(prompts):
    return [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize("template", [None, tiny.TEMPLATE, "<bos> " + tiny.TEMPLATE])
@pytest.mark.parametrize("prompt", ["w5 w6", ""])
def test_a_prompt_has_exactly_one_bos(template, prompt):
    [ids] = renderer_of(tiny.tokenizer(adds_bos=True, template=template)).encode(rows_of([prompt]))
    assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_tokenizers_closing_eos_stays_out_of_the_prompt():
    words = tiny.tokenizer()
    marks = [("<bos>", BOS), ("<eos>", EOS)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A <eos>", special_tokens=marks
    )
    assert renderer_of(words).encode(rows_of(["w5", "<bos> w5"])) == [[BOS, 5], [BOS, 5]]


def test_a_completion_keeps_the_space_that_its_tokenizer_would_drop():
    core = Tokenizer(models.WordLevel({"▁it": 0, "▁was": 1, "n't": 2}, "▁it"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert renderer_of(PreTrainedTokenizerFast(tokenizer_object=core)).decode("it", [0], [1, 2]) == " wasn't"


def test_prompts_past_the_context_are_counted_before_training(tmp_path):
    with pytest.raises(UserError, match=r"2 of the 3 prompts .* over 58 tokens.*task\.long_prompts=drop"):
        tiny.train(tmp_path / "run", task={"data": ["w5", LONG, LONG + " w5"]})
    assert not (tmp_path / "run").exists()


def test_long_prompts_can_be_dropped():
    with tiny.started(task={"data": ["w5", LONG], "long_prompts": "drop"}) as run:
        assert run.task.corpus.split.train == [{"prompt": "w5"}] and run.task.policy.lengths == (1, 6)


def test_truncating_keeps_role_markers_and_the_prompts_end():
    words = tiny.tokenizer(template=tiny.TEMPLATE, adds_bos=True)
    task = {"tokenizer": words, "data": [LONG], "long_prompts": "truncate", "max_prompt_tokens": 7}
    with tiny.started(task=task) as run:
        assert run.task.collect(1, 1, 1).batch.observations.tolist() == [[BOS, USER, 7, 8, 9, EOS, ASSISTANT]]


def test_conversations_need_a_chat_template():
    with pytest.raises(UserError, match="no chat template"):
        tiny.started(task={"data": [{"prompt": [{"role": "user", "content": "w5"}]}]}).__enter__()


@given(
    st.lists(st.lists(st.sampled_from(["w5", "é", "<eos>"]), max_size=9).map(" ".join), min_size=1), st.integers(1, 30)
)
def test_token_counts_never_fall_short_and_are_exact_past_the_limit(prompts, limit):
    encode = renderer_of(tiny.tokenizer(template=tiny.TEMPLATE)).encode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lengths, "ALWAYS_COUNTED", 0)
        counts = lengths.token_counts(rows_of(prompts), encode, limit)
    for count, ids in zip(counts, encode(rows_of(prompts)), strict=True):
        assert count == len(ids) or len(ids) <= count <= limit


def test_held_out_prompts_depend_on_their_text_alone():
    prompts = [f"w{5 + a} w{5 + b}" for a in range(15) for b in range(15)]
    splits = []
    for seed, data in [(0, prompts), (1, prompts[::-1] * 2)]:
        with tiny.started(seed=seed, task={"data": data}) as run:
            trained = {run.task.collect(i, 8, 1).samples[0]["prompt"] for i in range(1, 20)}
            result = run.task.evaluate()
            splits.append({row["prompt"] for row in run.task.corpus.split.held_out})
        assert result["evaluated_on"] == "held-out prompts"
        assert {sample["prompt"] for sample in result["samples"]} <= splits[-1]
        assert not splits[-1] & (trained | {row["prompt"] for row in run.task.corpus.split.train})
    assert splits[0] == splits[1] and 10 < len(splits[0]) < 40


def test_with_few_prompts_the_summary_says_it_used_the_training_ones():
    rows = [{"prompt": str(number)} for number in range(20)]
    split = split_rows(rows, None, 0.1)
    assert split.train == rows and len(split.held_out) == 20 and "training prompts" in split.description


@pytest.mark.parametrize("count", [0, 1, 100, 10_000, 10_101])
def test_the_digest_of_rows_is_the_one_that_saved_runs_have(count):
    rows = rows_of(f"é{number}" for number in range(count))
    assert rows_digest(rows) == digest(json.dumps(rows[at : at + 10_000]) for at in range(0, count, 10_000))


def test_an_epoch_visits_each_prompt_once():
    with tiny.started() as run:
        rollouts = [run.task.collect(iteration, 3, 1) for iteration in range(1, 5)]
    seen = [line["prompt"] for rollout in rollouts for line in rollout.samples.values()]
    assert [sorted(seen[start : start + 4]) for start in (0, 4, 8)] == [sorted(tiny.PROMPTS)] * 3


def test_a_tokenizer_may_outgrow_the_model_unless_a_prompt_uses_the_extra_tokens(tmp_path):
    task = {"tokenizer": tiny.tokenizer(40)}
    assert tiny.train(tmp_path / "fits", task=task).finished
    with pytest.raises(UserError, match=r"'w35', whose id is 35, and task\.model has only 32"):
        tiny.train(tmp_path / "run", task=task | {"data": ["w5", "w6 w35"]})
    assert not (tmp_path / "run").exists()
