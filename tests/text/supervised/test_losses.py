"""A plugin's own preference loss, and what no supervised loss may depend on."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import alignrl
from alignrl import UserError
from alignrl_text import PreferenceLoss
from tests.runs import assert_same_run, untimed, weights
from tests.text import tiny
from tests.text.supervised.test_stages import STAGES, first_loss, ids_of, logprob, pairs, train
from tests.text.tiny import EOS

PLUGIN = '''
import alignrl
from alignrl_text import PreferenceLoss


class Squared(PreferenceLoss):
    """The margin per token, held to a target."""

    name = "squared"
    target: float = 1.0

    def loss(self, chosen, rejected):
        return (chosen.reward / chosen.length - rejected.reward / rejected.length - self.target) ** 2


@alignrl.hookimpl
def alignrl_preference_losses():
    return [Squared]
'''


@pytest.mark.parametrize("stage", STAGES)
def test_the_options_of_sampling_change_no_supervised_loss(tmp_path, stage):
    plain = train(tmp_path / "plain", stage)
    other = train(tmp_path / "other", stage, task={"temperature": 0.3, "top_k": 2, "top_p": 0.5})
    assert untimed(plain) == untimed(other) and plain.summary["loss"] == other.summary["loss"]
    torch.testing.assert_close(weights(plain), weights(other), atol=0, rtol=0)


def test_the_options_of_sampling_apply_to_a_stages_completions(tmp_path):
    network, rows = tiny.with_logits([0.1 * (token == 6) for token in range(32)]), pairs(5)
    run = train(tmp_path, "sft", rows, network, task={"temperature": 1e-3}, algorithm={"learning_rate": 0})
    assert {sample["completion"] for sample in run.summary["samples"]} == {" w6 w6"}


@pytest.mark.parametrize("stage", ["dpo", "reward-model"])
def test_a_plugins_preference_loss_is_minimised_and_resumed(tmp_path, stage):
    (plugin := tmp_path / "squared.py").write_text(PLUGIN)
    rows, start = pairs(5), tiny.save(tmp_path / "start", tiny.model())
    changes = {
        "plugins": [str(plugin)],
        "preference_loss": {"name": "squared", "target": 0.5},
        "algorithm": {"label_smoothing": 0.1, "learning_rate": 1e-3},
    }
    run = train(tmp_path / "unbroken", stage, rows, start, iterations=4, **changes)
    train(tmp_path / "run", stage, rows, start, iterations=2, **changes)
    assert_same_run(alignrl.resume(tmp_path / "run", iterations=4, quiet=True), run)

    def per_token(row, side):
        prompt, completion = ids_of(row["prompt"]), ids_of(row[side])
        if stage == "reward-model":
            return run.policy.score([row["prompt"]], [row[side]])[0] / len(prompt + completion)
        tuned, text = AutoModelForCausalLM.from_pretrained(run.model_folder), (prompt, [*completion, EOS])
        return 0.1 * (logprob(tuned, *text) - logprob(tiny.model(), *text)) / len(text[1])

    margins = torch.tensor([per_token(row, "chosen") - per_token(row, "rejected") for row in rows])
    losses = 0.9 * (margins - 0.5) ** 2 + 0.1 * (-margins - 0.5) ** 2
    assert run.summary["loss"] == pytest.approx(losses.mean().item(), abs=1e-5)
    assert run.summary["loss"] < run.summary["before"]["loss"]


def test_a_preference_loss_that_averages_is_refused():
    class Averaged(PreferenceLoss):
        name = "averaged"

        def loss(self, chosen, rejected):
            return (rejected.reward - chosen.reward).mean()

    with pytest.raises(UserError, match="'averaged' must return one number for each pair"):
        first_loss("dpo", preference_loss=Averaged)
