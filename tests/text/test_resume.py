import pytest

import alignrl
from alignrl import RewardError, UserError
from tests.runs import assert_same_run
from tests.text import tiny


@pytest.mark.parametrize("batch_size", [3, 4], ids=["mid-epoch", "at an epoch's end"])
@pytest.mark.parametrize(
    ("value", "lora", "precision"), [("head", None, "bf16"), ("critic", None, "fp32"), ("critic", 2, "bf16")]
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, batch_size, value, lora, precision):
    folder = tiny.save(tmp_path / "start", tiny.model())
    algorithm = {"batch_size": batch_size, "epochs": 2, "minibatches": 2, "kl_target": 1}
    changes = {"value": value, "precision": precision, "task": {"lora": lora}, "algorithm": algorithm}
    unbroken = tiny.train(tmp_path / "unbroken", folder, iterations=4, **changes)
    tiny.train(tmp_path / "run", folder, iterations=2, **changes)
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=4, reward=tiny.odd_words, quiet=True))


def test_a_reward_that_fails_late_loses_no_iteration(tmp_path, capsys):
    folder, file = tiny.save(tmp_path / "start", tiny.model()), tmp_path / "rewards.py"
    working = (
        "calls = []\ndef score(completions):\n    calls.append(1)\n    return [len(text) for text in completions]\n"
    )
    changes = {"iterations": 4, "reward": {"name": "python", "function": f"{file}:score"}}
    file.write_text(working)
    unbroken = tiny.train(tmp_path / "unbroken", folder, **changes)
    file.write_text(working.replace("    return", "    assert len(calls) < 4\n    return"))
    with pytest.raises(RewardError, match="alignrl resume"):
        tiny.train(tmp_path / "run", folder, **changes)
    file.write_text(working)
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run"))
    output = capsys.readouterr().out
    assert "rewards.py has changed" in output and "after iteration 2" in output


def test_changed_data_or_starting_weights_are_refused(tmp_path):
    folder, data = tiny.save(tmp_path / "start", tiny.model()), tmp_path / "rows.jsonl"
    data.write_text('{"prompt": "w5"}\n')
    tiny.train(tmp_path / "run", folder, task={"data": data})
    data.write_text('{"prompt": "w6"}\n')
    with pytest.raises(UserError, match=r"task\.data has changed"):
        alignrl.resume(tmp_path / "run", reward=tiny.odd_words, quiet=True)
    data.write_text('{"prompt": "w5"}\r\n')
    tiny.save(folder, tiny.model(seed=1))
    with pytest.raises(UserError, match=r"task\.model, has changed"):
        alignrl.resume(tmp_path / "run", reward=tiny.odd_words, quiet=True)


@pytest.mark.parametrize("change", [{"words": [f"w{n}" for n in range(31, 4, -1)]}, {"template": tiny.TEMPLATE}])
def test_a_changed_tokenizer_is_refused(tmp_path, change):
    folder = tiny.save(tmp_path / "start", tiny.model())
    tiny.train(tmp_path / "run", folder)
    tiny.tokenizer(**change).save_pretrained(folder)
    with pytest.raises(UserError, match="tokenizer has changed"):
        alignrl.resume(tmp_path / "run", reward=tiny.odd_words, quiet=True)


def test_a_resume_takes_the_options_that_errors_advise(tmp_path):
    judge = tiny.save(tmp_path / "judge", tiny.classifier())
    changes = {"reward": {"name": "classifier", "model": judge, "label": "good"}}
    folder = tiny.save(tmp_path / "start", tiny.model())
    unbroken = tiny.train(tmp_path / "unbroken", folder, **changes)
    tiny.train(tmp_path / "run", folder, iterations=1, **changes)
    lighter = {"check_memory": False, "gradient_checkpointing": True, "micro_batch_tokens": 16}
    run = alignrl.resume(tmp_path / "run", iterations=2, task=lighter, reward={"truncate": True}, quiet=True)
    for name in ("reward", "kl", "grad_norm"):
        assert run.metrics[1][name] == pytest.approx(unbroken.metrics[1][name], rel=1e-3)


def test_a_reward_that_fails_at_once_says_how_to_go_on(tmp_path):
    folder = tiny.save(tmp_path / "start", tiny.model())
    with pytest.raises(RewardError, match="alignrl resume"):
        tiny.train(tmp_path / "run", folder, reward=lambda completions: 1 / 0)
    assert len(alignrl.resume(tmp_path / "run", reward=tiny.odd_words, quiet=True).metrics) == 2


def test_a_changed_reward_model_is_refused(tmp_path):
    judge = tiny.save(tmp_path / "judge", tiny.classifier(labels=["score"]))
    tiny.train(tmp_path / "run", tiny.save(tmp_path / "start", tiny.model()), reward={"name": "model", "model": judge})
    tiny.save(judge, tiny.classifier(labels=["score"], seed=1))
    with pytest.raises(UserError, match=r"reward model .*judge' has changed"):
        alignrl.resume(tmp_path / "run", iterations=3, quiet=True)
