"""Validation, checkpoints and exports of language models."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import alignrl
from tests.runs import assert_same_run, assert_same_training, weights
from tests.text import tiny

PROMPTS = [f"w{first} w{second}" for first in range(5, 15) for second in range(5, 15)]
PAIRS = [{"prompt": prompt, "chosen": " w20 w21", "rejected": " w22"} for prompt in PROMPTS]
REVERSED = [{"prompt": f"w16 w{word}", "chosen": " w22", "rejected": " w20 w21"} for word in range(5, 13)]
IDS = torch.tensor([[5, 6, 20, 21]])


class Countdown(alignrl.Reward):
    """Pays less at each call, so it shows any call that training should not have felt."""

    def setup(self, run):
        self.calls = 0

    def score(self, prompts, completions, completion_ids, **columns):
        self.calls += 1
        return [score - 10 * self.calls for score in tiny.odd_words(prompts, completions, completion_ids)]

    def state(self):
        return {"calls": self.calls}

    def load_state(self, state):
        self.calls = state["calls"]


@pytest.fixture
def start(tmp_path):
    return tiny.save(tmp_path / "start", tiny.model())


def supervised(out, start, name, task=None, **settings):
    tables = tiny.tables(start, task={"data": PAIRS, "eval_data": REVERSED} | (task or {}), algorithm={"name": name})
    del tables["reward"]
    return alignrl.train(out=out, quiet=True, **tables | {"iterations": 4} | settings)


@pytest.mark.parametrize("lora", [None, 2])
def test_validation_changes_nothing_and_the_best_model_is_the_one_of_its_iteration(tmp_path, start, lora):
    changes = {"reward": Countdown, "task": {"lora": lora}, "algorithm": {"kl_coef": 0}}
    plain = tiny.train(tmp_path / "plain", start, iterations=3, **changes)
    run = tiny.train(tmp_path / "validated", start, iterations=3, eval_every=1, **changes)
    assert_same_training(plain, run)
    assert all(line["source"] == "training" and line["kl"] != 0 for line in run.validation)
    assert run.summary["best"]["iteration"] == 1
    first = tiny.train(tmp_path / "first", start, iterations=1, **changes)
    assert_close(load_file(run.path / "best/model.safetensors"), weights(first)["model.safetensors"], atol=0, rtol=0)
    assert alignrl.load(run.path / "best").policy.act("w5") is not None
    kept = load_file(run.path / "checkpoints/best/000001/tensors.safetensors").values()
    trained = load_file(run.path / ("best/adapter/adapter_model.safetensors" if lora else "model/model.safetensors"))
    assert sum(map(torch.numel, kept)) == sum(map(torch.numel, trained.values()))


def test_validation_uses_held_out_prompts_that_the_reported_figure_does_not(tmp_path, start):
    asked = []

    def reward(prompts, completions):
        asked.append({*prompts})
        return [len(text) for text in completions]

    run = tiny.train(tmp_path / "run", start, eval_every=1, reward=reward, task={"data": PROMPTS, "eval_share": 0.3})
    before, trained, validated, also_trained, validated_again, after, *_ = asked
    assert validated == validated_again and before == after and len(validated) == 4
    assert not validated & (after | trained | also_trained) and run.validation[0]["source"] == "held-out"


def test_a_reward_that_fails_in_a_validation_is_asked_again_by_the_resume(tmp_path, start):
    calls = iter(range(100))

    def failing(prompts, completions, completion_ids):
        assert next(calls) < 2
        return tiny.odd_words(prompts, completions, completion_ids)

    failing.__name__ = failing.__qualname__ = "odd_words"
    unbroken = tiny.train(tmp_path / "unbroken", start, eval_every=1)
    with pytest.raises(alignrl.RewardError):
        tiny.train(tmp_path / "run", start, eval_every=1, reward=failing)
    assert (len(alignrl.load(tmp_path / "run").metrics), alignrl.load(tmp_path / "run").validation) == (1, [])
    run = alignrl.resume(tmp_path / "run", reward=tiny.odd_words, quiet=True)
    assert_same_run(unbroken, run)


@pytest.mark.parametrize("name", ["sft", "dpo", "reward-model"])
def test_a_supervised_run_keeps_its_lowest_loss_and_reports_it_on_other_rows(tmp_path, start, name):
    run = supervised(tmp_path / "run", start, name, eval_every=1)
    assert_same_training(supervised(tmp_path / "plain", start, name), run)
    best, chose = run.summary["best"], min(run.validation, key=lambda line: line["loss"])
    assert best["iteration"] == chose["iteration"] < 4 and best["loss"] != chose["loss"]
    # The rows that chose the model and those that scored it are the two halves of all eight.
    whole = alignrl.evaluate(run.path / "best", quiet=True)
    assert (best["loss"] + chose["loss"]) / 2 == pytest.approx(whole["loss"], rel=1e-4)
    assert (best["last"]["loss"] + run.validation[-1]["loss"]) / 2 == pytest.approx(run.summary["loss"], rel=1e-4)


def test_a_checkpoint_is_the_start_of_another_run_that_outlives_it(tmp_path, start):
    first = supervised(tmp_path / "first", start, "sft", {"lora": 2}, checkpoint_every=2)
    shorter = supervised(tmp_path / "shorter", start, "sft", {"lora": 2}, iterations=2)
    run = tiny.train(tmp_path / "second", str(first.path / "checkpoints/000002"), algorithm={"learning_rate": 0})
    assert_close(weights(run), weights(shorter), atol=0, rtol=0)
    shutil.rmtree(first.path / "checkpoints")
    assert len(alignrl.resume(run.path, iterations=3, reward=tiny.odd_words, quiet=True).metrics) == 3


def test_a_resume_changes_the_learning_rate_and_turns_the_kl_on(tmp_path, start):
    run = tiny.train(tmp_path / "run", start, algorithm={"kl_coef": 0})
    before, again = weights(run)["model.safetensors"], {"reward": tiny.odd_words, "quiet": True}
    before = {name: weight.clone() for name, weight in before.items()}
    alignrl.resume(run.path, iterations=3, algorithm={"learning_rate": 0, "kl_coef": 0.5}, **again)
    alignrl.resume(run.path, iterations=4, **again)
    assert_close(weights(run)["model.safetensors"], before, atol=0, rtol=0)
    assert [(line.get("kl_coef"), line["kl"] is None) for line in run.metrics] == [(None, True)] * 2 + [
        (0.5, False)
    ] * 2
    recorded = {(line["iteration"], line["option"], line["old"], line["new"]) for line in run.changes}
    assert recorded == {(2, "algorithm.learning_rate", 0.01, 0), (2, "algorithm.kl_coef", 0, 0.5)}


def test_a_supervised_resume_changes_the_learning_rate(tmp_path, start):
    run = supervised(tmp_path / "run", start, "dpo", iterations=1)
    alignrl.resume(run.path, iterations=2, algorithm={"learning_rate": 0.5, "beta": 0.2}, quiet=True)
    assert [line["learning_rate"] for line in run.metrics] == [0.01, 0.5] and len(run.changes) == 2


@torch.no_grad()
def assert_adapter_gives_the_export(run, base, auto_class=AutoModelForCausalLM):
    untrained, exported = base(IDS).logits, auto_class.from_pretrained(run.model_folder)(IDS).logits
    assert (exported - untrained).abs().max() > 1e-2
    assert_close(PeftModel.from_pretrained(base, run.path / "adapter")(IDS).logits, exported, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("targets", ["all-linear", ["c_attn", "lm_head"], ["wte"]])
def test_the_adapter_on_its_base_gives_the_exports_logits(tmp_path, start, targets):
    run = tiny.train(tmp_path / "run", start, task={"lora": 2, "lora_targets": targets})
    assert_adapter_gives_the_export(run, tiny.model())
    assert LoraConfig.from_pretrained(run.path / "adapter").base_model_name_or_path == start
    assert not (run.model_folder / "adapter").exists()


@pytest.mark.parametrize("tied", [True, False])
def test_the_adapter_holds_the_tokens_that_it_taught(tmp_path, tied):
    base = tiny.model("llama", tie_word_embeddings=tied)
    base.lm_head.weight.data[20] = base.lm_head.weight.data[30]
    run = supervised(tmp_path / "run", tiny.save(tmp_path / "start", base), "sft", {"lora": 2})
    assert LoraConfig.from_pretrained(run.path / "adapter").trainable_token_indices
    assert_adapter_gives_the_export(run, base)


def test_the_adapter_of_a_peft_model(tmp_path):
    given = get_peft_model(tiny.model("llama"), LoraConfig(r=2, target_modules=["q_proj"]), "mine")
    assert_adapter_gives_the_export(tiny.train(tmp_path, given), tiny.model("llama"))


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_the_adapter_of_a_reward_model_holds_its_head(tmp_path, architecture):
    base = tiny.classifier(architecture, labels=["reward"])
    run = supervised(tmp_path / "run", tiny.save(tmp_path / "start", base), "reward-model", {"lora": 2})
    assert_adapter_gives_the_export(run, base, AutoModelForSequenceClassification)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_bf16_export_is_the_rounded_fp32_one(tmp_path, start, lora):
    run = supervised(tmp_path / "run", start, "sft", {"lora": lora, "export_precision": "bf16"})
    full = load_file(alignrl.export(run.path, task={"export_precision": "fp32"}) / "model.safetensors")
    assert {weight.dtype for weight in full.values()} == {torch.float32}
    rounded = {name: weight.bfloat16() for name, weight in full.items()}
    assert_close(weights(run)["model.safetensors"], rounded, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(run.model_folder).dtype == torch.bfloat16
    assert (run.path / "adapter").exists() == bool(lora) and run.policy.act("w5") is not None
