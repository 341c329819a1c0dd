"""A run's folder, and the command line around it."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import alignrl
from alignrl import UserError
from alignrl.report.vocabulary import Vocabulary
from alignrl.run.folder import claimed
from alignrl.training.display import Display
from tests import bandit
from tests.runs import untimed


@pytest.fixture
def train(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bandit.toml").write_text('task = "bandit"')
    return lambda *arguments: cli("train", "bandit.toml", "--plugin", bandit.__file__, *arguments)


def test_a_run_repeats_from_its_own_config_and_changes_with_the_seed(train, cli):
    status, output, _ = train("--out", "first", "seed=3")
    assert status == 0 and "iteration 4/4  reward" in output and "left" in output and "\x1b" not in output
    assert (
        cli("train", "first/config.toml", "--out", "again")[0]
        == cli("train", "first/config.toml", "seed=4", "--out", "other")[0]
        == 0
    )
    first, again, other = map(alignrl.load, ("first", "again", "other"))
    assert untimed(first) == untimed(again) != untimed(other)
    assert [line["iteration"] for line in first.metrics] == [1, 2, 3, 4]
    assert first.summary["versions"]["torch"] == torch.__version__
    assert first.policy.softmax(0).tolist() == pytest.approx(first.summary["policy"])


def test_runs_without_out_get_folders_of_their_own(train, tmp_path):
    assert train()[0] == train()[0] == 0
    assert len(list((tmp_path / "runs").glob("bandit-*/summary.json"))) == 2


def test_nothing_is_overwritten(train, tmp_path):
    train("--out", "run")
    (tmp_path / "mine/model").mkdir(parents=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, message in [
        ("run", f"alignrl resume {tmp_path / 'run'}"),
        ("mine", "already holds model"),
        ("bandit.toml/x", "Cannot write"),
    ]:
        status, _, error = train("--out", folder, "seed=1")
        assert status == 2 and message in error and "Traceback" not in error
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", ["runs", "runs/one/model"])
def test_a_folder_next_to_a_run_points_to_it(train, cli, tmp_path, folder):
    train("--out", "runs/one")
    status, _, error = cli("eval", folder)
    assert status == 2 and f"The run {tmp_path / 'runs/one'} has one" in error


def test_two_runs_cannot_write_one_folder(train, cli, tmp_path):
    train("--out", "run")
    with claimed(tmp_path / "run", new=False):
        status, _, error = cli("resume", "run", "iterations=5")
    assert status == 2 and "Another process" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "sentimnt"], "Did you mean 'sentiment'"),
        (["train", "missing.toml"], "missing.toml"),
        (["train", "ppo"], "task.model is required"),
        (["train", "sentiment", "device=cuda:99"], "device 'cuda:99' cannot be used"),
        (["train", "sentiment", "--plugin", "missing.py"], "no file missing.py"),
        (["resume", "."], "not a run's folder"),
        (["report", "nowhere"], "there is no such folder"),
        (["train", "toy", "algorithm.lr=1"], "Did you mean 'learning_rate'"),
        (["list", "gea"], "Did you mean 'gae'"),
    ],
)
def test_wrong_input_gets_one_message_and_status_2(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli(*arguments)
    assert status == 2 and message in error and len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ['{"reward": 1.', "", "[]", "[" * 100_000], ids=["cut", "empty", "a list", "deep"])
def test_a_damaged_summary_is_named_and_a_resume_writes_it_again(train, cli, tmp_path, text):
    train("--out", "run")
    file = tmp_path / "run/summary.json"
    intact = file.read_text()
    file.write_text(text)
    for command in ("eval", "report"):
        status, _, error = cli(command, "run")
        assert status == 2 and "summary.json is damaged" in error and len(error.splitlines()) == 1
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        _ = alignrl.load("run").summary
    assert cli("resume", "run")[0] == 0 and file.read_text() == intact


def test_the_library_raises_and_leaves_torch_as_it_was(tmp_path):
    class Broken(bandit.Bandit):
        threads = torch.get_num_threads() + 1

        def setup(self, run):
            raise UserError("no arms")

    with pytest.raises(UserError, match="no arms"):
        alignrl.train(task=Broken, out=tmp_path / "run", quiet=True)
    assert torch.get_num_threads() == Broken.threads - 1 and not (tmp_path / "run").exists()


def test_list_gives_each_option_from_its_field(cli):
    [gae] = json.loads(cli("list", "gae", "--json")[1])
    [lam] = gae["options"]
    assert (lam["name"], lam["default"], lam["type"]) == ("lam", 0.95, "float ≥ 0, ≤ 1")
    assert "alignrl-trainer" in gae["package"] and lam["about"].startswith("λ")


def test_help_answers_without_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "alignrl", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "train" in result.stdout and "typer" in imported and "torch" not in imported


def test_a_terminal_gets_one_live_bar(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    display = Display(Vocabulary(), quiet=False)
    with display.progress(0, 2):
        display.show_iteration({"iteration": 1, "reward": 0.5, "kl": 2.0})
    output = capsys.readouterr().out
    assert "reward 0.5  kl 2" in output and "left" in output and "\x1b[" in output and "iteration 1/2" not in output


def test_a_models_text_cannot_drive_the_terminal(capsys, tmp_path):
    sample = {"prompt": "[bold]:smile:", "completion": "\x1b[2J\r\u202e\n"}
    Display(Vocabulary(), quiet=False).show_summary({"samples": [sample]}, tmp_path)
    assert "[bold]:smile: ▸\\x1b[2J\\r\\u202e\\n" in capsys.readouterr().out


def test_a_run_leaves_the_callers_random_numbers_alone(tmp_path):
    def draws_after(work):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        work()
        return random.random(), np.random.random(), float(torch.rand(()))

    assert draws_after(lambda: alignrl.train(task=bandit.Bandit, out=tmp_path, quiet=True)) == draws_after(lambda: None)


def test_a_run_keeps_its_folder_when_the_working_folder_changes(tmp_path, monkeypatch):
    class Wandering(bandit.Bandit):
        def verify(self, chosen):
            os.chdir(tmp_path / "elsewhere")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    alignrl.train(task=Wandering, iterations=1, out="run", quiet=True)
    monkeypatch.chdir(tmp_path)
    alignrl.resume("run", task=Wandering, value=bandit.Constant, iterations=2, quiet=True)
    assert len(alignrl.load("~/run").metrics) == 2 and not list((tmp_path / "elsewhere").iterdir())


def test_out_and_quiet_work_as_overrides(train, cli):
    assert train("out=3")[0] == 0
    assert cli("eval", "3", "quiet=true")[:2] == (0, "")
