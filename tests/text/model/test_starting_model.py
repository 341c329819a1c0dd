"""Loading the starting model, and keeping it whatever happens to its files."""

import json
import shutil
import tempfile

import pytest
import transformers
from huggingface_hub import constants

import alignrl
from alignrl import UserError
from tests.runs import assert_same_run
from tests.text import tiny

PAIRS = [{"prompt": f"w{word}", "chosen": " w5 w7", "rejected": " w6"} for word in range(5, 13)]
RUNS = {
    "reference": {"algorithm": {"kl_coef": 0.1}, "value": "critic"},
    "late reference": {"algorithm": {"kl_coef": 0}},
    "lora": {"algorithm": {"kl_coef": 0.1}, "task": {"lora": 2}},
    "dpo": {"algorithm": {"name": "dpo"}, "task": {"data": PAIRS}},
    "reward model": {"algorithm": {"name": "reward-model"}, "task": {"data": PAIRS, "lora": 2}},
}


def after_the_first_iteration(action):
    class Plugin:
        @staticmethod
        def alignrl_iteration_finished(metrics):
            if metrics["iteration"] == 1:
                action()

    return [Plugin]


def assert_unaffected(tmp_path, source, action, **changes):
    calm = tiny.train(tmp_path / "calm", source, **changes)
    run = tiny.train(tmp_path / "run", source, plugins=after_the_first_iteration(action), **changes)
    assert_same_run(calm, run)
    assert calm.summary == run.summary


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", RUNS)
def test_weights_copied_over_the_starting_model_do_not_reach_the_run(tmp_path, name, precision):
    folder, other = (tiny.save(tmp_path / str(seed), tiny.model(seed=seed)) for seed in (0, 1))

    def overwrite():
        shutil.copyfile(f"{other}/model.safetensors", f"{folder}/model.safetensors")

    assert_unaffected(tmp_path, folder, overwrite, precision=precision, **RUNS[name])


def test_a_bf16_checkpoint_may_be_deleted_and_comes_back_exactly(tmp_path):
    folder = tiny.save(tmp_path / "start", tiny.model().bfloat16())
    assert_unaffected(tmp_path, folder, lambda: shutil.rmtree(folder), **RUNS["lora"])


def test_the_starting_model_waits_in_memory_if_no_temporary_file_can_be_made(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "start", tiny.model())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_unaffected(tmp_path, folder, lambda: shutil.rmtree(folder), **RUNS["lora"])


def test_a_newer_commit_in_the_hubs_cache_does_not_reach_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    for seed in (0, 1):
        tiny.save(repository / "snapshots" / (str(seed) * 40), tiny.model(seed=seed))
    (repository / "refs").mkdir()
    (main := repository / "refs/main").write_text("0" * 40)
    assert_unaffected(tmp_path, "someone/tiny", lambda: main.write_text("1" * 40), **RUNS["lora"])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            OSError(
                "You are trying to access a gated repo.\nMake sure to have access to it at https://hub.test/a/b.\n"
            ),
            "It is a gated model. Ask for access at https://hub.test/a/b, and then log in",
        ),
        (
            ValueError("has model type `next` but Transformers does not recognize this architecture."),
            "'next', is unknown",
        ),
        (OSError("a/b does not appear to have a file named config.json."), "does not appear to have a file"),
        (OSError("a/b is not a local folder and is not a valid model identifier"), "Check the spelling"),
    ],
)
def test_a_hub_model_that_cannot_load_is_refused_for_its_own_cause(error, message, monkeypatch):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(UserError, match=message) as caught:
        tiny.started("a/b").__enter__()
    assert ("spelling" in str(caught.value)) == ("spelling" in message)


def test_a_model_that_is_newer_than_transformers_is_named_as_such(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "next"}))
    with pytest.raises(UserError, match=f"'next', is unknown to transformers {transformers.__version__}.*--upgrade"):
        alignrl.train(out=tmp_path / "run", quiet=True, **tiny.tables(str(tmp_path)))
