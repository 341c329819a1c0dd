"""What is trained and what stays frozen, with our adapter or the user's."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import alignrl
from alignrl import UserError
from tests.runs import assert_same_run
from tests.text import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[5, 6, 7, 8]])
END, TWINS = tiny.UNK, [tiny.UNK, *range(44, 64)]
PAIRS = [{"prompt": f"w{word}", "chosen": " w5 w7", "rejected": " w6"} for word in range(5, 13)]


def moved(before, after):
    before, after = before.state_dict(), after.state_dict()
    return {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}


def supervised(out, stage, network, task=(), **settings):
    task = {"model": network, "tokenizer": tiny.tokenizer(), "data": PAIRS, "max_new_tokens": 2} | dict(task)
    settings = {"iterations": 2, "algorithm": {"learning_rate": 1e-2}, "device": "cpu"} | settings
    return alignrl.train(stage, task=task, out=out, quiet=True, **settings)


@pytest.mark.parametrize(("tied", "noise"), [(True, 0), (False, 1e-3)])
def test_lora_learns_to_stop_at_a_token_that_the_model_never_learned(tmp_path, tied, noise):
    start = tiny.model("llama", 64, tie_word_embeddings=tied, hidden_size=32)
    with torch.no_grad():
        for layer in (start.get_input_embeddings(), start.lm_head):
            layer.weight[TWINS] = layer.weight[END] + noise * torch.linspace(-1, 1, len(TWINS))[:, None]
    words = tiny.tokenizer(64, template=tiny.TEMPLATE.replace("<eos>", "<unk>"))
    words.unk_token = None
    rows = [{"prompt": f"w{word}", "completion": "w9"} for word in range(5, 21)]
    task = {"tokenizer": words, "data": rows, "lora": 4}
    run = supervised(tmp_path, "sft", start, task, iterations=60, algorithm={"learning_rate": 2e-2}, precision="fp32")
    trained = AutoModelForCausalLM.from_pretrained(run.model_folder)
    assert tiny.own_logprobs(trained, [tiny.USER, 5, END, tiny.ASSISTANT], [9, END])[1].exp() > 0.99
    assert (trained.lm_head.weight != start.lm_head.weight).any(1).nonzero()[:, 0].tolist() == [END]
    assert (trained.lm_head.weight is trained.get_input_embeddings().weight) == tied


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"], ["embed_tokens"]])
@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_resume_and_are_no_part_of_the_reference(tmp_path, tied, targets):
    start = tiny.model("llama", tie_word_embeddings=tied)
    with torch.no_grad():
        start.lm_head.weight[20:] = start.lm_head.weight[tiny.EOS]
    folder, task = tiny.save(tmp_path / "start", start), {"lora": 2, "lora_targets": targets, "tokenizer": None}
    unbroken = supervised(tmp_path / "unbroken", "dpo", folder, task, iterations=3, precision="bf16")
    supervised(tmp_path / "run", "dpo", folder, task, precision="bf16")
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=3, task={"data": PAIRS}, quiet=True))
    exported = alignrl.evaluate(unbroken.path, task={"data": PAIRS}, quiet=True)
    assert exported["margin"] == pytest.approx(unbroken.summary["margin"], abs=1e-5) and exported["margin"] > 0


def test_lora_leaves_learned_embeddings_alone(tmp_path):
    start = tiny.model("llama")
    trained = supervised(tmp_path, "sft", start, {"lora": 2}).policy.model
    assert {name.split(".")[-2].partition("_")[2] for name in moved(start, trained)} == {"proj"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("config", "changed"),
    [
        (LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False), {"q_proj"}),
        (LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"]), {"v_proj", "lm_head"}),
        (LoraConfig(r=2, target_modules=["lm_head"]), {"lm_head"}),
        (IA3Config(target_modules=["k_proj"], feedforward_modules=[]), {"k_proj"}),
    ],
)
def test_a_peft_model_trains_only_its_adapter(tmp_path, config, changed, precision):
    base = tiny.model("llama", tie_word_embeddings=True)
    adapted = get_peft_model(copy.deepcopy(base), config).eval()
    with tiny.started(adapted, precision=precision, algorithm={"kl_coef": 0.1}, value="critic") as run:
        assert sum(weight.numel() for weight in run.task.parameters()) == adapted.num_parameters(only_trainable=True)
        kl = [run.algorithm.iterate(iteration).metrics["kl"] for iteration in (1, 2)]
        run.task.export(tmp_path)
        with run.task.policy.in_fp32():
            trained = run.task.policy.network.model(IDS).logits
            assert_close(run.task.policy.frozen_copies()[0].model(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert kl[0] == 0 != kl[1]
    assert_close(exported(IDS).logits, trained, atol=1e-4, rtol=0)
    assert {name.split(".")[-2] for name in moved(base, exported)} == changed


@pytest.mark.parametrize("with_peft", [False, True])
@pytest.mark.parametrize("stage", ["sft", "reward-model"])
def test_the_stages_leave_frozen_weights_frozen(tmp_path, stage, with_peft):
    base = tiny.model("llama")
    given = copy.deepcopy(base).requires_grad_(False)
    if with_peft:
        given = get_peft_model(given, LoraConfig(r=2, target_modules=["layers.1.mlp.up_proj"]))
    else:
        given.model.layers[1].mlp.up_proj.requires_grad_(True)
    run = supervised(tmp_path, stage, given, precision="bf16")
    auto_class = AutoModelForCausalLM if stage == "sft" else AutoModelForSequenceClassification
    assert moved(base, auto_class.from_pretrained(run.model_folder)) == {"model.layers.1.mlp.up_proj.weight"}


def test_a_model_with_nothing_to_train_is_refused_unless_it_may_be_unfrozen(tmp_path):
    frozen = tiny.model("llama").requires_grad_(False)
    with pytest.raises(UserError, match=r"Every weight of task\.model is frozen"):
        supervised(tmp_path / "refused", "sft", frozen)
    trained = supervised(tmp_path / "run", "sft", frozen, {"keep_frozen": False}).policy.model
    assert moved(frozen, trained) == frozen.state_dict().keys()


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_a_run_that_merged_an_adapter_into_tied_embeddings_goes_on_so(tmp_path, targets):
    base = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path / "base", tiny.model("llama", tie_word_embeddings=True))
    )
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    folder = tiny.save(tmp_path / "adapter", adapted)
    run = tiny.train(tmp_path / "run", folder, task={"untie_adapted": False}, algorithm={"learning_rate": 0})
    config = run.path / "config.toml"
    lines = config.read_text(encoding="utf-8").splitlines(keepends=True)
    config.write_text("".join(line for line in lines if "untie_adapted" not in line), encoding="utf-8")
    given = {"task": {"data": tiny.PROMPTS}, "reward": tiny.odd_words, "quiet": True}
    assert_close(
        alignrl.resume(run.path, iterations=3, **given).policy.model(IDS).logits,
        adapted.merge_and_unload()(IDS).logits,
    )
    assert alignrl.evaluate(run.path, **given)["kl"] == pytest.approx(0, abs=1e-5)


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    prompted = get_peft_model(tiny.model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UserError, match="cannot be merged"):
        tiny.train(tmp_path, prompted)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [32, 33]},
    ],
)
def test_an_adapters_folder_may_bring_added_tokens(tmp_path, options, tied):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path / "base", tiny.model("llama", tie_word_embeddings=tied))
    )
    base.resize_token_embeddings(34, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(r=2, **{"target_modules": ["q_proj"]} | options)).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    ids = torch.tensor([[5, 32, 33, 6]])
    with tiny.started(tiny.save(tmp_path / "adapter", adapted, tiny.tokenizer(34)), task={"data": ["w32 w33"]}) as run:
        run.task.export(tmp_path / "export")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "export")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0
    )
