import math
import sys

import numpy as np
import pytest
import torch

import alignrl
from alignrl import RewardError, UserError
from tests.text import tiny

REVERSED = [f"w{index}" for index in range(31, 4, -1)]
JUDGE_TEMPLATE = "{% for m in messages %}w30 {{ m.content }} w31 {% endfor %}<eos>"


def judged(network, words=None, label="good", **options):
    return {"name": "classifier", "model": network, "tokenizer": words or tiny.tokenizer(), "label": label, **options}


def scores_of(reward, batch_size=4, **changes):
    with tiny.started(reward=reward, **changes) as run:
        return list(run.task.collect(1, batch_size, 1).samples.values())


@torch.no_grad()
def logits_alone(network, words, text, **options):
    return network(torch.tensor([words(text, **options)["input_ids"]])).logits[0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("template", [None, JUDGE_TEMPLATE])
@pytest.mark.parametrize(("architecture", "pad"), [("gpt2", None), ("gpt2", 0), ("bert", 2), ("fnet", 2), ("xlnet", 2)])
def test_a_reward_model_scores_each_text_as_it_would_alone(side, template, architecture, pad):
    sizes = {"gpt2": {}, "xlnet": {"d_head": 8, "d_inner": 16}}.get(architecture, {"intermediate_size": 16})
    judge = tiny.classifier(architecture, pad_token_id=pad, **sizes)
    words = tiny.tokenizer(words=REVERSED, template=template, padding_side=side, adds_bos=True)
    samples = scores_of(judged(judge, words), task={"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE)})
    for sample in samples:
        prompt, completion = sample["prompt"], sample["completion"]
        text = f"w30 {prompt} w31 w30 {completion} w31 <eos>" if template else f"{prompt} {completion}"
        expected = logits_alone(judge, words, text, add_special_tokens=not template).softmax(0)[1]
        assert sample["reward"] == pytest.approx(float(expected), abs=1e-5)


def test_a_function_may_be_annotated_with_names_that_only_a_type_checker_sees(tmp_path):
    (tmp_path / "typed.py").write_text("def f(completions: Sequence[str]): return [len(c) for c in completions]")
    samples = scores_of(f"{tmp_path}/typed.py:f")
    assert [sample["reward"] for sample in samples] == [len(sample["completion"]) for sample in samples]


def test_a_label_is_chosen_by_name():
    forward, backward = (
        np.array([sample["reward"] for sample in scores_of(judged(tiny.classifier(labels=order)))])
        for order in [("bad", "good"), ("GOOD", "bad")]
    )
    assert forward == pytest.approx(1 - backward) and abs(forward - 0.5).max() > 0.01


@pytest.mark.parametrize(
    ("files", "option", "ending", "told"),
    [
        ({}, "auto", "", True),
        ({}, True, " <eos>", False),
        ({"training_args.bin": "RewardConfig eos_token"}, "auto", " <eos>", False),
        ({"training_args.bin": "RewardConfig eos_token"}, False, "", False),
        ({"README.md": "tags: [reward-trainer]\n- TRL: 1.2.0"}, "auto", " <eos>", False),
        ({"README.md": "tags: [reward-trainer]\n- TRL: 0.19.1"}, "auto", "", True),
    ],
)
def test_a_reward_model_reads_a_final_eos_if_it_was_trained_with_one(tmp_path, files, option, ending, told):
    judge, said = tiny.classifier(labels=("score",)), []
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    reward = {"name": "model", "model": tiny.save(tmp_path, judge), "append_eos": option}
    with alignrl.Setup(alignrl.configure(**tiny.tables(reward=reward)), said.append).started() as run:
        scores = run.rewards[0].score(["w5", "w6 w7"], [" w8", " w9"])
    expected = [float(logits_alone(judge, tiny.tokenizer(), text + ending)) for text in ("w5 w8", "w6 w7 w9")]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert any("reward.append_eos=true" in line for line in said) == told


def test_a_reward_models_template_gets_the_rows_variables():
    judge, words = tiny.classifier(labels=("score",)), tiny.tokenizer(template="{{ opening }} " + JUDGE_TEMPLATE)
    with tiny.started(reward={"name": "model", "model": judge, "tokenizer": words}) as run:
        asked = [{"role": "user", "content": "w5"}]
        [score] = run.rewards[0].score([asked], ["w6"], chat_template_kwargs=[{"opening": "w9"}])
    assert score == pytest.approx(float(logits_alone(judge, words, "w9 w30 w5 w31 w30 w6 w31 <eos>")), abs=1e-5)


@pytest.mark.parametrize("label", ["god", None])
def test_a_wrong_label_lists_the_right_ones(label):
    with pytest.raises(UserError, match="labels are: bad, good"):
        scores_of(judged(tiny.classifier(), label=label))


def test_a_single_logit_goes_through_a_sigmoid():
    judge = tiny.classifier(labels=("score",))
    for sample in scores_of(judged(judge, label=None)):
        logit = logits_alone(judge, tiny.tokenizer(), sample["prompt"] + sample["completion"])
        assert sample["reward"] == pytest.approx(float(logit.sigmoid()), abs=1e-5)


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        scores_of({"name": "classifier", "model": tiny.save(tmp_path, tiny.model()), "label": "LABEL_1"})


def test_prompts_past_the_reward_models_context_are_counted_or_cut():
    judge = tiny.classifier(n_positions=8)
    with pytest.raises(UserError, match=r"2 of the 4 prompts .*reward\.truncate=true"):
        scores_of(judged(judge))
    for sample in scores_of(judged(judge, truncate=True)):
        kept = " ".join((sample["prompt"] + sample["completion"]).split()[-8:])
        assert sample["reward"] == pytest.approx(
            float(logits_alone(judge, tiny.tokenizer(), kept).softmax(0)[1]), abs=1e-5
        )


def on_w7(value):
    return lambda prompts: [value() if prompt == "w7" else 0.0 for prompt in prompts]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (on_w7(lambda: math.nan), "returned nan for the prompt 'w7'"),
        (on_w7(lambda: math.inf), "returned inf for the prompt 'w7'"),
        (on_w7(lambda: "1"), "returned '1' for the prompt 'w7'"),
        (on_w7(lambda: 1 / 0), r"raised ZeroDivisionError.*test_rewards.py, line \d+\) on the prompt 'w7'"),
        (on_w7(lambda: 10**400), "returned 10+ for the prompt 'w7'"),
        (on_w7(sys.exit), "raised SystemExit.* on the prompt 'w7'"),
        (lambda prompts: [1.0], "returned 1 scores for 4 completions"),
        (lambda prompts: 1.0, "returned 1.0 for 4 completions"),
        (lambda prompts: torch.ones(len(prompts), 1), r"for the prompt .* not \(B, 1\)"),
    ],
)
def test_a_bad_answer_names_the_function_and_the_sample(answer, message):
    def judge(prompts, completions):
        return answer(prompts)

    with pytest.raises(RewardError, match=f"The reward 'judge' .*{message}"):
        scores_of(judge)


def test_a_sample_with_no_score_leaves_the_batch_and_is_counted():
    def odd_only(completions, **columns):
        return [3.0 if index % 2 else None for index in range(len(completions))]

    with tiny.started(reward=odd_only) as run:
        rollout = run.task.collect(1, 8, 4)
    assert rollout.batch.group.tolist() == [0, 0, 1, 1]
    assert (rollout.metrics["reward"], rollout.metrics["unscored"]) == (3, 4)


def test_a_batch_with_no_scores_changes_nothing(tmp_path):
    run = tiny.train(tmp_path, reward=lambda completions: [None] * len(completions))
    assert [(line["reward"], line["updates"]) for line in run.metrics] == [(None, 0)] * 2
    torch.testing.assert_close(run.policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_rewards_are_summed_by_weight_where_they_apply():
    def two(completions):
        return np.full(len(completions), 2)

    def five_on_w7(prompts, completions):
        return [torch.tensor(5.0) if prompt == "w7" else None for prompt in prompts]

    with tiny.started(reward=[two, {"name": "python", "function": five_on_w7, "weight": -0.1}]) as run:
        rollout = run.task.collect(1, 4, 1)
    assert {s["prompt"]: s["reward"] for s in rollout.samples.values()} == dict.fromkeys(tiny.PROMPTS, 2) | {"w7": 1.5}
    assert (rollout.metrics["reward/two"], rollout.metrics["reward/five_on_w7"]) == (2, 5)


@pytest.mark.parametrize("prompt", ["w5", [{"role": "user", "content": "w5"}]])
def test_a_function_gets_the_rows_shape_and_columns_and_cannot_damage_them(prompt):
    calls = []

    def spy(asked, answered, /, **columns):
        calls.append((asked[0], answered[0], list(columns["tags"][0]), list(columns["completion_ids"][0])))
        columns["tags"][0].clear()
        columns["completion_ids"][0].clear()
        return [0]

    task = {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE), "data": [{"prompt": prompt, "tags": ["a"]}]}
    with tiny.started(reward=spy, task=task) as run:
        run.task.collect(1, 1, 1)
        sample = run.task.collect(2, 1, 1).samples[0]
    text = sample["completion"]
    answer = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
    assert calls[1] == (prompt, answer, ["a"], sample["completion_ids"])


def test_text_needs_a_reward():
    with pytest.raises(UserError, match="needs a reward"):
        alignrl.configure("ppo", task={"model": "m", "data": ["a"]})


def test_a_function_gets_each_argument_by_its_name():
    assert all(
        s["reward"] == len(s["completion_ids"])
        for s in scores_of(lambda prompts, completion_ids: [*map(len, completion_ids)])
    )
    with pytest.raises(RewardError, match="takes 'answer', which is not one of: completion_ids, prompts, completions"):
        scores_of(lambda prompts, answer: [0] * len(prompts))


def test_unknown_names_are_not_filled_by_position():
    with pytest.raises(RewardError, match=r"takes 'responses', which is not one of: .*prompts, completions"):
        scores_of(lambda responses, queries: [*map(len, responses)])
    assert all(s["reward"] == len(s["completion"]) for s in scores_of(lambda p, c: [*map(len, c)]))


def test_a_reward_that_is_only_logged_does_not_turn_none_into_zero():
    def not_w7(prompts):
        return [None if prompt == "w7" else 2.0 for prompt in prompts]

    with tiny.started(reward=[not_w7, {"name": "length", "weight": 0}]) as run:
        rollout = run.task.collect(1, 4, 1)
    assert (len(rollout.batch), rollout.metrics["reward"], rollout.metrics["unscored"]) == (3, 2, 1)
    assert rollout.metrics["reward/length"] == pytest.approx(-rollout.metrics["length"] / 6)


def test_a_function_may_have_the_signature_of_a_reward_class():
    def score(prompts, completions, /, **columns):
        return [len(prompt) - len(completion) for prompt, completion in zip(prompts, completions, strict=True)]

    assert all(s["reward"] == len(s["prompt"]) - len(s["completion"]) for s in scores_of(score))


def test_a_context_is_found_where_the_config_does_not_state_it_plainly():
    judge = tiny.classifier("roberta", intermediate_size=16, max_position_embeddings=10, pad_token_id=1)
    with pytest.raises(UserError, match="in the reward model's 8"):
        scores_of(judged(judge))
    assert len(scores_of(judged(judge, truncate=True))) == 4
    with pytest.raises(UserError, match="the model reads 12"):
        tiny.started(tiny.model("mpt", max_seq_len=12)).__enter__()


def test_a_column_with_a_space_in_its_name_reaches_a_parameter(tmp_path):
    (tmp_path / "rows.csv").write_text("Prompt,Target Length\nw5,7\n")
    (tmp_path / "mine.py").write_text("def score(completions, target_length):\n    return [*map(int, target_length)]")
    task = {"data": tmp_path / "rows.csv"}
    assert scores_of(f"{tmp_path}/mine.py:score", task=task)[0]["reward"] == 7
    with pytest.raises(RewardError, match="columns are 'target length'"):
        scores_of(lambda completions, **columns: columns["Target Length"], task=task)


@pytest.mark.parametrize(("text_of", "told"), [(lambda turns: turns, True), (lambda turns: turns[0]["content"], False)])
def test_a_function_that_takes_messages_for_text_is_pointed_out(text_of, told):
    def reward(completions):
        return [len(text_of(completion)) for completion in completions]

    task = {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE), "data": [[{"role": "user", "content": "w5"}]]}
    said = []
    with alignrl.Setup(alignrl.configure(**tiny.tables(task=task, reward=reward)), said.append).started() as run:
        run.algorithm.iterate(1)
    assert any('completion[0]["content"]' in line for line in said) == told
