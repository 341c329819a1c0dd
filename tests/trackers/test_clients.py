"""The real clients: W&B offline, and MLflow on a local database. Nothing leaves the machine."""

import json
import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

import alignrl
from tests.bandit import Bandit, Constant
from tests.installing import with_path
from tests.processes.launch import ROOT, torchrun

pytestmark = pytest.mark.slow
PASSWORD = "correct-horse-9"


@pytest.fixture(autouse=True)
def local_only(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def wandb_records(file):
    """The file is a LevelDB log of protocol buffers: blocks of 32 KiB, in which a record may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        at += left if (left := -at % 32768) < 7 else 0


def read_wandb(folder):
    def table(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    records = [record for file in files for record in wandb_records(file)]
    [_] = {record.run.run_id for record in records if record.HasField("run")}
    history = [table(record.history.item) for record in records if record.HasField("history")]
    assert [row["_step"] for row in history] == list(range(1, len(history) + 1))
    config = table(item for record in records for item in record.config.update)
    return SimpleNamespace(
        curve=lambda name: [(row["iteration"], row[name]) for row in history if name in row],
        iterations=config["iterations"],
        config=json.dumps(config),
        finished=[record.exit.exit_code for record in records if record.HasField("exit")][-1] == 0,
    )


def read_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{folder.parent}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("alignrl").experiment_id])
    assert run.info.run_name == folder.name
    return SimpleNamespace(
        curve=lambda name: sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, name)),
        iterations=int(run.data.tags.get("resumed.iterations", run.data.params["iterations"])),
        config=json.dumps(run.data.params),
        finished=run.info.status == "FINISHED",
    )


READERS = {"wandb": read_wandb, "mlflow": read_mlflow}


def curve(lines, name):
    return [(line["iteration"], line[name]) for line in lines]


@pytest.mark.parametrize("name", READERS)
def test_one_tracked_run_equals_the_logs_across_a_resume_that_repeats_iterations(name, tmp_path, monkeypatch):
    def crash(metrics):
        if metrics["iteration"] == 6:
            raise ZeroDivisionError

    folder, options = tmp_path / "run", {"task": Bandit, "value": Constant, "quiet": True}
    plugins = [SimpleNamespace(alignrl_iteration_finished=crash)]
    with pytest.raises(ZeroDivisionError):
        alignrl.train(
            out=folder, tracker=name, iterations=7, checkpoint_every=3, eval_every=2, plugins=plugins, **options
        )
    assert not READERS[name](folder).finished

    monkeypatch.chdir(folder)  # the clients' defaults depend on the working folder
    run = alignrl.resume(folder, iterations=8, **options)
    tracked = READERS[name](folder)
    assert tracked.finished and tracked.iterations == 8
    assert tracked.curve("reward") == curve(run.metrics, "reward") and len(run.metrics) == 8
    assert tracked.curve("validation/reward") == curve(run.validation, "reward") and len(run.validation) >= 4
    assert tracked.curve("evaluation/reward") == [(8, run.summary["reward"])]


def test_a_killed_run_leaves_no_gap_and_no_double(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time, types, alignrl\n"
        "from tests.bandit import Bandit\n"
        "def kill(metrics):\n"
        "    if metrics['iteration'] == 6:\n"
        "        time.sleep(3)  # for the trackers' threads to send\n"
        "        os.kill(os.getpid(), 9)\n"
        "plugins = [types.SimpleNamespace(alignrl_iteration_finished=kill)]\n"
        "options = dict(tracker=['wandb', 'mlflow'], iterations=8, checkpoint_every=3, out='run', plugins=plugins)\n"
        "alignrl.train(task=Bandit, **options)\n"
    )
    assert subprocess.run([sys.executable, "train.py"], env=with_path(ROOT, ROOT / "plugins")).returncode
    run = alignrl.resume("run", task=Bandit, value=Constant, quiet=True)
    for read in READERS.values():
        assert read(run.path).curve("reward") == curve(run.metrics, "reward") and len(run.metrics) == 8


def test_both_from_the_command_line_get_no_secret(tmp_path):
    (tmp_path / "env.py").write_text("import gymnasium\ndef make(password): return gymnasium.make('CartPole-v1')\n")
    arguments = ["task.env=env.py:make", f"task.env_kwargs.password={PASSWORD}", 'tracker=["wandb", "mlflow"]']
    command = [sys.executable, "-m", "alignrl", "train", "cartpole-ppo", "iterations=1", *arguments, "--out", "run"]
    subprocess.run(command, check=True)
    for read in READERS.values():
        tracked = read(tmp_path / "run")
        assert tracked.finished and "<secret>" in tracked.config
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and PASSWORD.encode() in file.read_bytes()]


def test_mlflow_takes_names_that_it_would_refuse_and_replaces_a_deleted_run(tmp_path):
    import mlflow

    class Odd(Bandit):
        def evaluate(self):
            return {"pass@4": 0.5, "reward/<lambda>": 1, "reward//../x": True, "none": None}

    options = {"task": Odd, "value": Constant, "quiet": True}
    run = alignrl.train(out="run", tracker={"name": "mlflow", "uri": "sqlite:///mlflow.db"}, **options)
    mlflow.MlflowClient(run.config["tracker"]["uri"]).delete_run(
        json.loads((run.path / "mlflow.json").read_text())["id"]
    )
    alignrl.resume("run", **options)
    tracked = read_mlflow(run.path)
    assert tracked.curve("evaluation/pass_at_4") == [(4, 0.5)]
    assert tracked.curve("reward") == curve(run.metrics, "reward")


def test_wandb_leaves_the_scripts_own_run_open(tmp_path):
    import wandb

    with wandb.init(dir=tmp_path / "own") as own:
        run = alignrl.train(task=Bandit, tracker="wandb", out="run", quiet=True)
        own.log({"still": 1})
        assert wandb.run is own and own.step == 1
    assert read_wandb(run.path).curve("reward") == curve(run.metrics, "reward")


def test_of_two_processes_only_the_first_logs(tmp_path):
    (tmp_path / "train.py").write_text(
        "import alignrl\n"
        "from tests.bandit import Bandit\n"
        "alignrl.train(task=Bandit, tracker=['wandb', 'mlflow'], out='run')\n"
    )
    assert torchrun("train.py", cwd=tmp_path).returncode == 0
    for read in READERS.values():
        assert read(tmp_path / "run").curve("reward") == curve(alignrl.load("run").metrics, "reward")
