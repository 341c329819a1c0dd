import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, pipeline

import alignrl
from alignrl_text import Sequences
from tests.text.tiny import own_logprobs

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize(("precision", "mean_error"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_real_models_take_every_shortcut_and_keep_their_logprobs(model, precision, mean_error):
    config = alignrl.configure(
        "sentiment", precision=precision, task={"model": model}, reward=lambda prompts: [0] * len(prompts)
    )
    with alignrl.Setup(config).started() as run, torch.no_grad():
        batch = run.task.collect(1, 6, 3).batch
        found = run.task.score(batch, set()).logprobs
        untaken = {name for name, taken in vars(run.task.policy.network.shortcuts).items() if not taken}
        assert untaken == {"cache", "left_padding", "graphs"}  # the shared cache replaces two, and one is CUDA's
        assert torch.equal(found, run.task.reference_logprobs(batch))
    plain, text = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), Sequences.of(batch)
    expected = torch.cat([own_logprobs(plain, *pair) for pair in zip(text.prompts, text.completions, strict=True)])
    assert (found[batch.mask].cpu() - expected).abs().mean() < mean_error


def test_the_demo_learns_and_plain_transformers_agrees(tmp_path):
    run = alignrl.train("sentiment", out=tmp_path, quiet=True)
    summary = run.summary
    assert summary["evaluated_on"] == "held-out prompts"
    assert 0.35 < summary["before"]["reward"] < 0.65 and summary["reward"] >= 0.9 and summary["kl"] <= 8

    judge = pipeline("text-classification", run.config["reward"]["model"], top_k=None, device="cpu")
    verdicts = judge([sample["prompt"] + sample["completion"] for sample in summary["samples"]])
    positive = [score["score"] for verdict in verdicts for score in verdict if score["label"] == "POSITIVE"]
    assert sum(positive) / len(positive) == pytest.approx(summary["reward"], abs=0.01)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), run.policy.model.state_dict())
