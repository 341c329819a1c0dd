"""The stages with real tokenizers and chat templates, and the recipe `chat`."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import alignrl
from tests.text.supervised.test_stages import turns

pytestmark = pytest.mark.real_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    {"prompt": "How was the film?", "chosen": "Wonderful, from start to end.", "rejected": "Dull."},
    {"prompt": "And the food?", "chosen": "Very good.", "rejected": "It was cold, and it came late."},
]


def test_sft_on_a_conversation_is_transformers_own_loss_on_the_replies():
    messages = turns("Name a colour.", "Red.", "Another?", "Blue, like the sky.")
    config = alignrl.configure("sft", precision="fp32", task={"model": CHAT_MODEL, "data": [{"messages": messages}]})
    with alignrl.Setup(config).started() as run:
        found = run.algorithm.iterate(1).metrics

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    encoded = tokenizer(text, return_offsets_mapping=True)
    replies = [f"{turn['content']}<|im_end|>" for turn in messages[1::2]]
    spans = [range(text.index(reply), text.index(reply) + len(reply)) for reply in replies]
    trained = torch.tensor([[any(start in span for span in spans) for start, _ in encoded["offset_mapping"]]])
    ids, model = (
        torch.tensor([encoded["input_ids"]]),
        AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32),
    )
    assert found["steps"] == trained.sum()
    assert found["loss"] == pytest.approx(model(ids, labels=ids.masked_fill(~trained, -100)).loss.item(), abs=1e-3)


def test_dpo_moves_a_chat_model_with_its_defaults(tmp_path):
    task = {"model": CHAT_MODEL, "data": PAIRS, "max_new_tokens": 4}
    run = alignrl.train("dpo", task=task, out=tmp_path, quiet=True)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert run.summary["accuracy"] == 1 and run.summary["loss"] < 0.5


def test_a_chat_model_becomes_a_reward_model_that_plain_transformers_reads(tmp_path):
    task = {"model": CHAT_MODEL, "data": PAIRS, "lora": 4, "gradient_checkpointing": True}
    run = alignrl.train("reward-model", task=task, precision="fp32", out=tmp_path, quiet=True)
    model = AutoModelForSequenceClassification.from_pretrained(run.model_folder)
    chats = [turns(pair["prompt"], pair["chosen"]) for pair in PAIRS]
    inputs = AutoTokenizer.from_pretrained(run.model_folder).apply_chat_template(
        chats, padding=True, return_tensors="pt"
    )
    assert run.summary["chosen_reward"] == pytest.approx(model(**inputs).logits.mean().item(), abs=1e-3)
    assert run.summary["loss"] < run.summary["before"]["loss"]


def test_the_chat_recipe_learns_to_follow_its_instruction(tmp_path):
    summary = alignrl.train("chat", out=tmp_path, quiet=True).summary
    assert summary["evaluated_on"] == "held-out prompts"
    assert summary["before"]["reward/success"] < 0.2 and summary["reward/success"] >= 0.8
