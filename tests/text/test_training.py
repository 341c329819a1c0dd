"""Whole runs on tiny models."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, BartConfig, BartForConditionalGeneration, LlamaConfig

import alignrl
from alignrl import UserError
from alignrl_policy_gradient.advantages.grpo import GroupRelative
from alignrl_text import Sequences
from alignrl_text.task import TextTask
from tests.text import tiny


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"value": {"name": "critic", "clip": 0.2}, "algorithm": {"epochs": 2, "minibatches": 2}},
        {"precision": "bf16"},
        {"task": {"lora": 4}},
    ],
    ids=["head", "critic", "bf16", "lora"],
)
def test_ppo_learns_to_say_the_rewarded_words(tmp_path, changes):
    changes = changes | {"task": {"eval_samples": 32} | changes.get("task", {})}
    changes["algorithm"] = {"batch_size": 32, "learning_rate": 0.03} | changes.get("algorithm", {})
    run = tiny.train(tmp_path, iterations=20, **changes)
    assert run.summary["before"]["kl"] == 0
    assert run.summary["reward"] > run.summary["before"]["reward"] + 1 and run.summary["kl"] > 0.5


def test_the_ppo_recipe_needs_only_a_model_data_and_a_reward(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = tiny.model(n_positions=128)
    tiny.save("start", network, tiny.tokenizer(template=tiny.TEMPLATE))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "w5 w6", "worth": 2}))
    (tmp_path / "rewards.py").write_text("def score(completions, worth, **_):\n    return worth\n")
    given = ["task.model=start", "task.data=rows.jsonl", "reward.name=python", "reward.function=rewards.py:score"]
    status, output, _ = cli("train", "ppo", *given, "iterations=1", "precision=fp32", "device=cpu")
    [folder] = (tmp_path / "runs").iterdir()
    run = alignrl.load(folder)

    assert (
        status == 0 and "'<user> w5 w6 <eos> <assistant>'" in output and "Evaluated on the training prompts" in output
    )
    assert {"iteration", "seconds", "kl", "length", "steps", "clip_fraction"} <= run.metrics[0].keys()
    assert run.metrics[0]["reward"] == run.summary["reward"] == 2
    for sample in run.samples:
        expected = tiny.own_logprobs(network, sample["prompt_ids"], sample["completion_ids"]).sum()
        assert sample["logprob"] == pytest.approx(float(expected), abs=1e-3)
    assert AutoTokenizer.from_pretrained(folder / "model").chat_template == tiny.TEMPLATE
    assert isinstance(run.policy.act("w5", max_new_tokens=3), str)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral"])
def test_the_export_gives_the_trained_logits_in_plain_transformers(tmp_path, lora, architecture):
    ids = torch.tensor([[5, 6, 7, 8]])
    start = tiny.model(architecture, tie_word_embeddings=True)
    with tiny.started(start, task={"lora": lora}) as run:
        run.algorithm.iterate(1)
        run.task.export(tmp_path)
        trained = run.task.policy.network.model(ids).logits
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert_close(loaded(ids).logits, trained, atol=1e-4, rtol=0)
    assert (trained - start(ids).logits).abs().max() > 0.01


def test_a_lora_export_from_bf16_training_keeps_the_base_in_full_precision(tmp_path):
    run = tiny.train(tmp_path, precision="bf16", task={"lora": 2}, algorithm={"learning_rate": 0})
    assert_close(run.policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, 2])
def test_from_a_trained_adapter_the_reference_is_the_starting_policy(tmp_path, lora):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base", tiny.model("llama")))
    adapted = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    base.config.save_pretrained(tmp_path / "adapter")  # as some trainers do
    with tiny.started(str(tmp_path / "adapter"), task={"lora": lora}) as run:
        kl = [run.algorithm.iterate(iteration).metrics["kl"] for iteration in (1, 2, 3)]
        batch = run.task.collect(4, 1, 1).batch
        found = run.task.reference_logprobs(batch)[0]
        assert ("_reference" in vars(run.task.policy)) == (lora is None)
    assert kl[0] == 0 and kl[2] != 0
    assert_close(
        found, tiny.own_logprobs(adapted, batch.observations[0].tolist(), batch.actions[0].tolist()), atol=1e-4, rtol=0
    )


def test_a_critic_can_start_from_a_reward_model(tmp_path):
    judge = tiny.classifier("llama", seed=1, labels=("score",))
    with tiny.started(value={"name": "critic", "model": tiny.save(tmp_path, judge)}) as run:
        assert_close(run.value.module.trunk.model.state_dict(), judge.model.state_dict())
        assert run.algorithm.iterate(1).metrics["value_loss"] > 0


def test_a_critic_with_another_tokenizer_is_refused(tmp_path):
    other = tiny.save(tmp_path, tiny.model(), tiny.tokenizer(words=["x", "y"]))
    with pytest.raises(UserError, match="another tokenizer"):
        tiny.started(value={"name": "critic", "model": other}).__enter__()


def test_models_that_cannot_be_trained_are_refused_by_name(tmp_path):
    encoder = tiny.save(tmp_path / "bert", tiny.model("bert", intermediate_size=16))
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tiny.save(tmp_path / "bart", BartForConditionalGeneration(BartConfig(vocab_size=32, **sizes)))
    (tmp_path / "empty").mkdir()
    tiny.model().save_pretrained(tmp_path / "wordless")
    remote = tiny.save(tmp_path / "remote", tiny.model())
    (tmp_path / "remote/config.json").write_text('{"model_type": "new", "auto_map": {"AutoConfig": "code.Config"}}')
    (tmp_path / "remote/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for folder, message in [
        (encoder, "not a causal language model"),
        (tmp_path / "bart", "an encoder and a decoder"),
        (tmp_path / "empty", "Cannot load task.model"),
        (tmp_path / "missing", "Cannot load task.model"),
        (tmp_path / "wordless", "no tokenizer files"),
        (remote, "task.trust_remote_code=true"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.train(tmp_path / "run", str(folder))
    assert not (tmp_path / "run").exists() and not (tmp_path / "ran").exists()


def test_the_users_own_model_object_is_left_alone(tmp_path):
    network = tiny.model()
    tiny.train(tmp_path, network)
    assert_close(network.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_a_model_too_large_for_memory_is_refused_from_its_config_alone(tmp_path):
    LlamaConfig(hidden_size=16384, num_hidden_layers=400, intermediate_size=65536).save_pretrained(tmp_path / "huge")
    with pytest.raises(UserError, match=r"needs about \d{5}\.\d GB.*task\.lora=16 or value\.name=head"):
        tiny.train(tmp_path / "run", str(tmp_path / "huge"), value="critic")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_tied_embeddings_exports_the_trained_logits(tmp_path, target):
    ids = torch.tensor([[5, 6, 7, 8]])
    start = tiny.model("llama", tie_word_embeddings=True)
    with tiny.started(start, task={"lora": 2, "lora_targets": [target]}) as run:
        run.algorithm.iterate(1)
        run.task.export(tmp_path)
        trained = run.task.policy.network.model(ids).logits
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, trained, atol=1e-4, rtol=0)
    assert (trained - start(ids).logits).abs().max() > 0.01


def test_a_model_that_would_export_only_its_adapter_is_refused(tmp_path):
    from peft import LoraConfig

    network = tiny.model("llama")
    network.add_adapter(LoraConfig(r=2))
    with pytest.raises(UserError, match="Give the adapter's folder"):
        tiny.train(tmp_path, network)


def test_the_policy_is_greedy_at_temperature_0_and_stays_in_its_context(tmp_path):
    network = tiny.model(n_positions=14)
    policy = tiny.train(tmp_path, network, algorithm={"learning_rate": 0}).policy
    greedy = network.generate(torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)[0, 2:]
    expected = tiny.tokenizer().decode(greedy, skip_special_tokens=True).split()
    assert expected and policy.act("w5 w6", temperature=0).split() == expected
    with pytest.raises(UserError, match="20 tokens, and the model reads 14"):
        policy.act("w5 " * 20)
    with pytest.raises(TypeError, match="use generate"):
        policy.act(["w5", "w6"])
    with pytest.raises(UserError, match="That is a run's folder"):
        tiny.train(tmp_path / "next", str(tmp_path))


def test_the_policy_keeps_a_sliding_window_however_long_its_prompt(tmp_path):
    network, ids = tiny.model("mistral", sliding_window=20), [5 + 7 * n % 27 for n in range(50)]
    policy = tiny.train(tmp_path, network, algorithm={"learning_rate": 0}).policy
    greedy = network.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, 50:]
    expected = tiny.tokenizer().decode(greedy, skip_special_tokens=True).split()
    assert expected and policy.act(tiny.tokenizer().decode(ids), 12, temperature=0).split() == expected


def test_a_model_name_too_long_for_a_path_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Cannot load task\.model"):
        tiny.train(tmp_path, "m" * 300)


def test_the_start_up_checks_fit_the_smallest_models():
    with tiny.started(tiny.with_logits([2.0, 0.0]), task={"data": [""], "temperature": 0.5}) as run:
        logprobs = run.task.policy.network.score(Sequences([[1], [1]], [[0], [1]])).logprobs
    assert logprobs.flatten().tolist() == pytest.approx([-0.0181, -4.0181], abs=1e-4)
    judge = {"name": "model", "model": tiny.classifier(labels=["score"], n_positions=4), "tokenizer": tiny.tokenizer()}
    with pytest.raises(UserError, match="does not fit the reward model's 4 tokens"):
        tiny.started(reward=judge).__enter__()


def test_a_stop_id_that_the_generation_config_replaced_does_not_stop():
    network = tiny.model(eos_token_id=7)
    network.generation_config.eos_token_id = 9
    with tiny.started(network) as run:
        assert run.task.policy.stop_ids == {tiny.EOS, 9}


def test_a_wrong_tokenizer_is_blamed_on_its_own_option(tmp_path):
    for wrong in (tiny.tokenizer().backend_tokenizer, str(tmp_path / "missing")):
        with pytest.raises(UserError, match=r"task\.tokenizer"):
            tiny.started(task={"tokenizer": wrong}).__enter__()


@pytest.mark.parametrize("lora", [None, 2])
def test_grpo_with_one_update_scores_each_row_once_and_learns_the_same(lora, tmp_path, monkeypatch):
    """An advantage that declares the reference gets the pass before the update, as it needs."""

    class Declaring(GroupRelative):
        name, needs = "declaring", {*GroupRelative.needs, alignrl.Need.REFERENCE}

    rows, score = [], TextTask.score
    monkeypatch.setattr(
        TextTask, "score", lambda self, batch, needs: rows.append(len(batch)) or score(self, batch, needs)
    )
    options = {"algorithm": {"name": "grpo", "group_size": 4, "kl_coef": 0.5}, "iterations": 3}
    options["task"] = {"lora": lora, "micro_batch_tokens": 16}
    once = tiny.train(tmp_path / "once", **options)
    assert sum(rows) == 3 * 8
    twice = tiny.train(tmp_path / "twice", advantage=Declaring, **options)
    assert sum(rows) > 2 * 3 * 8 and once.metrics[-1]["kl"] != 0
    for name in ("reward", "kl", "grad_norm"):
        assert [line[name] for line in once.metrics] == pytest.approx([line[name] for line in twice.metrics], abs=1e-5)
