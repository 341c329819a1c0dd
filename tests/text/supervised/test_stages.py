"""SFT, the reward model and DPO, against each model's own forward pass."""

import json
import math
import random
import re
from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import alignrl
from alignrl import UserError
from tests.runs import assert_same_run
from tests.text import tiny
from tests.text.tiny import ASSISTANT, BOS, EOS, USER

STAGES = ["sft", "reward-model", "dpo"]


def words(*ids):
    return "".join(f" w{token}" for token in ids)


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


def pairs(count, seed=0):
    """Rows that every stage can read. Odd words are preferred to even ones."""
    rng = random.Random(seed)

    def some(choices):
        return words(*rng.choices(choices, k=rng.randint(1, 6)))

    odd, even = range(5, 32, 2), range(6, 32, 2)
    return [{"prompt": some(range(5, 32)), "chosen": some(odd), "rejected": some(even)} for _ in range(count)]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def tables(stage, rows=None, network=None, *, task=(), algorithm=(), **others):
    task = {"data": rows or pairs(5), "max_new_tokens": 2, "eval_samples": 2} | dict(task)
    made = tiny.tables(network, task=task, algorithm={"name": stage} | dict(algorithm))
    return {key: value for key, value in (made | {"reward": None} | others).items() if value is not None}


def train(out, *arguments, **changes):
    return alignrl.train(out=out, quiet=True, **tables(*arguments, **changes))


@contextmanager
def started(*arguments, say=lambda text: None, **changes):
    with alignrl.Setup(alignrl.configure(**tables(*arguments, **changes)), say).started() as run:
        yield run.algorithm


def first_loss(*arguments, **changes):
    with started(*arguments, **changes) as stage:
        return stage.iterate(1).metrics["loss"]


def logprob(network, prompt, completion):
    return tiny.own_logprobs(network, prompt, completion).sum().item()


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_sft_takes_the_token_mean_over_completions_and_their_end(architecture):
    network = tiny.model(architecture)
    rows = [{"prompt": "w5 w6", "completion": "w7"}, {"prompt": "w8", "completion": words(*range(9, 17))}]
    total = logprob(network, [BOS, 5, 6], [7, EOS]) + logprob(network, [BOS, 8], [*range(9, 17), EOS])
    found = first_loss("sft", rows, network, task={"tokenizer": tiny.tokenizer(adds_bos=True)})
    assert found == pytest.approx(-total / 11, abs=1e-5)


def test_sft_trains_all_of_a_text_with_no_prompt_outside_the_template():
    found = first_loss("sft", [{"text": "w5 w6"}], task={"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE)})
    assert found == pytest.approx(-logprob(tiny.model(), [BOS], [5, 6, EOS]) / 3, abs=1e-5)


FORGETFUL = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role == 'user' or loop.last else 'w31' }}")
WHOLE = {"messages": turns("w5", "w6 w7", "w8", "w9")}
SPLIT = {"prompt": turns("w5", "w6 w7", "w8"), "completion": turns("", "w9")[1:]}


@pytest.mark.parametrize(
    ("row", "option", "template", "history", "both"),
    [
        (WHOLE, "auto", tiny.TEMPLATE, [6, 7], True),
        (WHOLE, "auto", FORGETFUL, [31], True),
        (WHOLE, "last", tiny.TEMPLATE, [6, 7], False),
        (SPLIT, "auto", tiny.TEMPLATE, [6, 7], False),
        (SPLIT, "all", tiny.TEMPLATE, [6, 7], True),
    ],
    ids=["whole", "rewritten", "last", "prompt", "all"],
)
def test_sft_trains_replies_and_never_the_users_turns(row, option, template, history, both):
    network, opening = tiny.model(), [USER, 5, EOS, ASSISTANT]
    last = logprob(network, [*opening, *history, EOS, USER, 8, EOS, ASSISTANT], [9, EOS])
    expected = (last + logprob(network, opening, [6, 7, EOS])) / 5 if both else last / 2
    found = first_loss("sft", [row], task={"tokenizer": tiny.tokenizer(template=template)}, algorithm={"turns": option})
    assert found == pytest.approx(-expected, abs=1e-5)


@pytest.mark.parametrize(
    ("template", "prompt", "reply", "stops"),
    [
        (tiny.TEMPLATE.replace("<eos>", "<bos>"), [USER, 5, BOS, ASSISTANT], [6, BOS], [EOS, BOS]),
        (tiny.TEMPLATE.replace("<eos>", ""), [USER, 5, ASSISTANT], [6, EOS], EOS),
        (tiny.TEMPLATE.replace("%}<assistant>", "%}<assistant> w30"), [USER, 5, EOS, ASSISTANT, 30], [6, EOS], EOS),
    ],
    ids=["own end", "no end", "own opening"],
)
def test_sft_teaches_the_end_of_a_turn_that_the_export_stops_at(tmp_path, template, prompt, reply, stops):
    rows, task = [{"prompt": "w5", "completion": " w6"}], {"tokenizer": tiny.tokenizer(template=template)}
    run = train(tmp_path, "sft", rows, task=task, iterations=1)
    assert run.metrics[0]["loss"] == pytest.approx(-logprob(tiny.model(), prompt, reply) / 2, abs=1e-5)
    assert AutoModelForCausalLM.from_pretrained(run.model_folder).generation_config.eos_token_id == stops


@pytest.mark.parametrize("lora", [None, 2])
def test_dpo_is_bradley_terry_on_log_ratios_to_the_start(tmp_path, lora):
    rows, start = pairs(5), tiny.model("llama")
    run = train(tmp_path, "dpo", rows, start, task={"lora": lora}, algorithm={"beta": 0.3, "label_smoothing": 0.1})
    tuned = AutoModelForCausalLM.from_pretrained(run.model_folder)

    def reward(row, side):
        text = ids_of(row["prompt"]), [*ids_of(row[side]), EOS]
        return 0.3 * (logprob(tuned, *text) - logprob(start, *text))

    margins = torch.tensor([reward(row, "chosen") - reward(row, "rejected") for row in rows])
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2)) and run.summary["before"]["accuracy"] == 0.5
    assert run.summary["margin"] == pytest.approx(margins.mean().item(), abs=1e-4) and margins.mean() > 0.1
    losses = -0.9 * logsigmoid(margins) - 0.1 * logsigmoid(-margins)
    assert run.summary["loss"] == pytest.approx(losses.mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "task"), [("bert", {}), ("bert", {"lora": 4}), ("gpt2", {"lora": 4}), ("fnet", {})], ids=str
)
def test_a_reward_model_learns_pairs_and_loads_in_plain_transformers(tmp_path, architecture, task):
    sizes = {} if architecture == "gpt2" else {"intermediate_size": 16}
    start = tiny.save(tmp_path / "start", tiny.classifier(architecture, **sizes))
    held_out = pairs(50, seed=1)
    changes = {"task": task | {"eval_data": held_out}, "algorithm": {"learning_rate": 0.005}, "iterations": 50}
    if architecture == "fnet":  # padding disturbs it, so each text takes a pass of its own
        changes["iterations"] = 2
    run = train(tmp_path / "run", "reward-model", pairs(300), start, **changes)
    model = AutoModelForSequenceClassification.from_pretrained(run.model_folder)

    @torch.no_grad()
    def score(row, side):
        return model(torch.tensor([ids_of(row["prompt"] + row[side])])).logits.item()

    margins = torch.tensor([score(row, "chosen") - score(row, "rejected") for row in held_out])
    assert run.summary["loss"] == pytest.approx(-logsigmoid(margins).mean().item(), abs=1e-4)
    assert run.summary["accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert run.summary["accuracy"] >= 0.85 or architecture == "fnet"
    row = held_out[0]
    assert run.policy.score([row["prompt"]], [row["chosen"]]) == pytest.approx([score(row, "chosen")], abs=1e-5)


@pytest.mark.parametrize("trained_as_chat", [False, True])
def test_as_a_reward_a_model_reads_text_as_it_did_in_training(tmp_path, trained_as_chat):
    chat = {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE)}
    folder = train(tmp_path, "reward-model", task=chat | {"chat": trained_as_chat}, iterations=1).model_folder
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with tiny.started(reward={"name": "model", "model": folder}, task=chat | {"chat": not trained_as_chat}) as run:
        [found] = run.rewards[0].score(["w5"], [" w6"])
    text = "<user> w5 <eos> <assistant> w6 <eos>" if trained_as_chat else "w5 w6"
    assert found == pytest.approx(model(torch.tensor([tokenizer.encode(text)])).logits.item(), abs=1e-5)


def test_a_classifier_is_refused_as_a_reward_model():
    reward = {"name": "model", "model": tiny.classifier(), "tokenizer": tiny.tokenizer()}
    with pytest.raises(UserError, match=r"2 outputs.*reward\.name=classifier.*bad, good"):
        tiny.started(reward=reward).__enter__()


@pytest.mark.parametrize("stage", STAGES)
def test_micro_batches_and_recomputation_leave_the_gradient_alone(stage):
    def gradient(**task):
        # With so large an epsilon, Adam's step is the gradient times a constant.
        algorithm = {"adam_epsilon": 1e3, "learning_rate": 1e3, "max_grad_norm": None}
        with started(stage, task=task, algorithm=algorithm) as algorithm:
            before = [weight.detach().clone() for weight in algorithm.optimizer.parameters]
            algorithm.iterate(1)
            moves = [weight - start for weight, start in zip(algorithm.optimizer.parameters, before, strict=True)]
            return moves, len(algorithm.micro_batches(algorithm.examples))

    (whole, one), (split, many) = gradient(), gradient(micro_batch_tokens=8, gradient_checkpointing=True)
    assert one == 1 and many >= 4 and max(move.abs().max() for move in whole) > 0.01
    assert_close(split, whole, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("stage", "lora"), [("sft", None), ("reward-model", None), ("reward-model", 2), ("dpo", 2)])
def test_a_resumed_stage_matches_an_unbroken_one_and_evaluates_alike(tmp_path, stage, lora):
    start = tiny.save(tmp_path / "start", tiny.model(resid_pdrop=0.5))
    changes = {"task": {"lora": lora}, "algorithm": {"batch_size": 2}}
    unbroken = train(tmp_path / "unbroken", stage, None, start, iterations=4, **changes)
    train(tmp_path / "broken", stage, None, start, iterations=2, **changes)
    resumed = alignrl.resume(tmp_path / "broken", iterations=4, quiet=True)
    assert_same_run(resumed, unbroken)
    again = alignrl.evaluate(resumed.path, quiet=True)
    assert again["loss"] == pytest.approx(resumed.summary["loss"], abs=1e-4)
    assert again["before"]["loss"] == pytest.approx(resumed.summary["before"]["loss"]) != again["loss"]


@pytest.mark.parametrize(
    ("rows", "epochs", "iterations"), [(3, None, 3), (240, None, 120), (808, None, 202), (10, 2, 5)]
)
def test_the_length_of_a_run_follows_its_data(rows, epochs, iterations):
    changes = {"task": {"eval_share": 0}, "algorithm": {"batch_size": 4, "epochs": epochs}, "iterations": None}
    with started("sft", pairs(rows), **changes) as stage:
        assert stage.run.settings.iterations == iterations


def test_no_held_out_prompt_is_trained_on():
    with started("dpo", pairs(150)) as stage:
        trained, held_out = (
            [tuple(example[0].turns[0].observation_ids) for example in part]
            for part in (stage.examples, stage.held_out)
        )
    assert len(trained) + len(held_out) == 150 and len(held_out) >= 8 and not {*trained} & {*held_out}


def test_a_tuned_policy_is_judged_by_a_reward_if_the_run_has_one(tmp_path):
    task = {"eval_samples": 32, "max_new_tokens": 4}
    run = train(tmp_path, "sft", pairs(120), task=task, iterations=20, reward=tiny.odd_words)
    assert run.summary["evaluated_on"] == "held-out rows"
    assert run.summary["loss"] < run.summary["before"]["loss"] - 0.3
    share = [result["reward"] / result["length"] for result in (run.summary["before"], run.summary)]
    assert share[1] > share[0] + 0.15


LONG = {"prompt": words(*range(5, 25)), "chosen": words(7), "rejected": words(8)}


@pytest.mark.parametrize("stage", STAGES)
def test_a_row_past_the_context_is_an_error_with_the_count(stage):
    with pytest.raises(UserError, match=r"2 of the 152 rows in task.data are over 16 .*long_prompts=drop"):
        first_loss(stage, [*pairs(150), LONG, LONG], tiny.model(n_positions=16))


def test_truncation_cuts_the_prompts_words_and_keeps_markers_and_completion():
    said, task = [], {"tokenizer": tiny.tokenizer(template=tiny.TEMPLATE), "long_prompts": "truncate"}
    found = first_loss("sft", [LONG], task=task, algorithm={"max_tokens": 8}, say=said.append)
    expected = logprob(tiny.model(), [USER, 22, 23, 24, EOS, ASSISTANT], [7, EOS])
    assert found == pytest.approx(-expected / 2, abs=1e-5)
    assert "1 lost the start of their prompt, and 0 were dropped" in said[0]


def test_a_cut_completion_is_told_and_teaches_no_stop():
    said, rows = [], [{"prompt": "w5", "completion": words(*range(6, 30))}]
    found = first_loss("sft", rows, task={"long_prompts": "truncate"}, algorithm={"max_tokens": 4}, say=said.append)
    assert found == pytest.approx(-logprob(tiny.model(), [5], [6, 7, 8]) / 3, abs=1e-5)
    assert "1 lost the end of a completion" in said[0]


@pytest.mark.parametrize("stage", ["reward-model", "dpo"])
@pytest.mark.parametrize(
    ("handling", "counts"),
    [
        ("truncate", {"trained": 6, "evaluated": 6, "truncated": 1, "too_long": 0, "identical": 1}),
        ("drop", {"trained": 5, "evaluated": 5, "truncated": 0, "too_long": 2, "identical": 0}),
    ],
)
def test_a_pair_made_identical_by_the_limit_is_dropped_and_counted(stage, handling, counts):
    late = {"prompt": "w5", "chosen": words(*range(5, 25), 7), "rejected": words(*range(5, 25), 8)}
    rows, said = [*pairs(5), late, LONG], []
    with started(stage, rows, task={"long_prompts": handling}, algorithm={"max_tokens": 14}, say=said.append) as run:
        assert run.evaluate()["rows"] == counts
    assert any("the length limit made 1 of them so" in line for line in said) == (handling == "truncate")


@pytest.mark.parametrize(
    ("stage", "rows", "message"),
    [
        ("sft", ["w5"], r"needs `completion`.*task\.columns\.completion="),
        ("dpo", [{"prompt": "w5", "completion": "w6"}], "needs `chosen` and `rejected`"),
        ("reward-model", [{"chosen": "w5", "rejected": "w5"}], "1 are identical pairs"),
        ("sft", [WHOLE], "no chat template"),
    ],
)
def test_rows_that_a_stage_cannot_use_are_refused(stage, rows, message):
    with pytest.raises(UserError, match=message):
        first_loss(stage, rows)


@pytest.mark.parametrize(
    "recipe", [["sft"], ["dpo"], ["reward-model"], ["ppo", "algorithm.name=reward-model"]], ids=str
)
def test_a_stage_needs_only_a_model_and_data(tmp_path, cli, recipe):
    start = tiny.save(tmp_path / "start", tiny.model())
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(20))))
    given = [f"task.model={start}", f"task.data={tmp_path / 'pairs.jsonl'}", "precision=fp32"]
    status, output, errors = cli("train", *recipe, *given, "--out", tmp_path / "run")
    run = alignrl.load(tmp_path / "run")
    assert status == 0 and "4 iterations of 16 rows make 3.2 epochs" in output, errors
    assert run.config["iterations"] == len(run.metrics) == 4
    assert run.summary["loss"] < run.summary["before"]["loss"]


def test_a_token_with_no_embedding_is_refused_before_training(tmp_path):
    task = {"model": tiny.model(vocabulary=16), "tokenizer": tiny.tokenizer(), "max_new_tokens": 2}
    with pytest.raises(UserError, match="only 16 embeddings"):
        alignrl.train("sft", task=task | {"data": [{"prompt": "w5", "completion": " w31"}]}, out=tmp_path, quiet=True)


@pytest.mark.parametrize(
    ("stage", "rate", "lora_rate"), [("sft", 5e-5, 3e-4), ("reward-model", 2e-5, 3e-4), ("dpo", 5e-6, 5e-5)]
)
def test_the_listed_learning_rate_is_the_one_that_a_run_gets(cli, stage, rate, lora_rate):
    _, output, _ = cli("list", stage)
    listed = re.search(r"learning_rate = (\S+) .* With LoRA the default is (\S+)\.", output)
    configs = [alignrl.configure(stage, task={"model": "m", "data": "d", "lora": lora}) for lora in (None, 2)]
    assert [*map(float, listed.groups())] == [config.algorithm.learning_rate for config in configs] == [rate, lora_rate]
