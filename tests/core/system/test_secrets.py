import json
from typing import Annotated

import gymnasium as gym
import pytest

import alignrl
from alignrl.system.redaction import SECRET, redacted
from tests import bandit
from tests.core.report.test_report import written

KEY = "made-up-0123456789"
SMALL = ["iterations=1", "algorithm.batch_size=64", "algorithm.epochs=1", "task.eval_episodes=1"]


def locked(api_key, headers):
    assert (api_key, headers) == (KEY, {"Authorization": KEY[::-1]})
    return gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "table",
    [
        *({name: "hunter2"} for name in ["api_key", "apiKey", "X-Api-Key", "OPENAI_API_KEY", "hf_token", "token"]),
        *({name: "hunter2"} for name in ["password", "db_password", "client_secret", "aws_secret_access_key"]),
        {"password": 123456},
        {"wandb_key": KEY},
        {"api_keys": ["hunter2"]},
        {"servers": [{"auth": ("me", "hunter2")}]},
        {"url": "https://me:hunter2@example.com/"},
        {"url": "https://example.com/?v=1&api_key=hunter2"},
        {"database": "host=here password=hunter2"},
        {"header": "Bearer hunter2"},
    ],
    ids=json.dumps,
)
def test_a_secret_is_known_by_its_name_or_its_form(table):
    text = json.dumps(redacted(table))
    assert SECRET in text and not any(secret in text for secret in ("hunter2", "123456", KEY))


def test_other_options_are_left_as_they_are():
    table = {"max_new_tokens": 8, "eos_token": "<|im_end|>", "observation_key": "pixels", "has_key": True, "key": "a"}
    table |= {"api_key_file": "key.txt", "url": "http://example.com:8000/v1?keys_held=2", "author": "me", "api_key": ""}
    assert redacted(table) == table


def test_a_secret_reaches_no_file_or_screen_and_is_asked_for_again(tmp_path, cli):
    secrets = [f"task.env_kwargs.api_key={KEY}", f"task.env_kwargs.headers.Authorization={KEY[::-1]}"]
    results = [
        cli("train", "cartpole-ppo", f"task.env={__file__}:locked", *secrets, *SMALL, "--out", tmp_path),
        cli("resume", tmp_path, "iterations=2"),
        cli("resume", tmp_path, "iterations=2", *secrets),
        cli("eval", tmp_path, *secrets),
        cli("train", "cartpole-ppo", f"task.env_kwargs.api_key={KEY}", "--out", tmp_path / "b"),  # Gymnasium quotes it
    ]
    assert [status for status, _, _ in results] == [0, 2, 0, 0, 2]
    assert "Give it again, as in task.env_kwargs.api_key=" in results[1][2] and SECRET in results[4][2]
    everything = repr(results).encode() + b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert KEY.encode() not in everything and KEY[::-1].encode() not in everything


def test_a_report_hides_a_secret_that_an_older_run_saved(tmp_path):
    assert "hunter3" not in alignrl.write_report(written(tmp_path / "old", api_key="hunter3")).read_text("utf-8")


class WithRows(bandit.Bandit):
    data: Annotated[alignrl.Location, alignrl.Rows()]


@pytest.mark.parametrize(
    "rows", [["private row"], [{"prompt": "private row", "secret": 7}], {"prompt": ["private row"]}]
)
def test_rows_are_kept_for_a_resume_and_only_counted_in_the_report(tmp_path, capsys, rows):
    alignrl.train(task=WithRows(data=rows), iterations=1, out=tmp_path)
    assert "private row" not in (tmp_path / "report.html").read_text("utf-8") + capsys.readouterr().out
    assert alignrl.load(tmp_path).config["task"]["data"] == rows
