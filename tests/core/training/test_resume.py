import errno
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import alignrl
from alignrl import RunError, UserError
from alignrl.run import checkpoints
from alignrl.run.checkpoints import Checkpoints
from tests import bandit
from tests.runs import assert_same_run

OPTIONS = {"kl_coef": 0.1, "kl_target": 0.01, "epochs": 2, "minibatches": 2}


def train(out, *plugins, task="bandit", **changes):
    return alignrl.train(
        task=task, algorithm=OPTIONS, out=out, quiet=True, plugins=[bandit.__file__, *plugins], **changes
    )


def after(iteration, action):
    class Trigger:
        @staticmethod
        def alignrl_iteration_finished(metrics):
            if metrics["iteration"] == iteration:
                action()

    return Trigger


def saved(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").glob("0*"))


@pytest.fixture
def unbroken(tmp_path):
    return train(tmp_path / "unbroken")


def test_iterations_is_the_new_total(tmp_path, unbroken, cli):
    train(tmp_path / "run", iterations=2)
    assert cli("resume", tmp_path / "run", "iterations=4")[0] == 0
    assert_same_run(unbroken, alignrl.load(tmp_path / "run"))
    assert cli("resume", tmp_path / "run")[0] == 0
    assert_same_run(unbroken, alignrl.load(tmp_path / "run"))
    status, _, error = cli("resume", tmp_path / "run", "iterations=3")
    assert status == 2 and "already done 4" in error


@pytest.mark.parametrize(
    "number", [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
)
def test_a_signal_saves_the_run_and_stops_it(tmp_path, unbroken, number):
    usual = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    with pytest.raises(KeyboardInterrupt, match="alignrl resume"):
        train(tmp_path / "run", after(2, lambda: signal.raise_signal(number)))
    assert saved(tmp_path / "run") == [2] and signal.signal(number, usual) == signal.SIG_DFL
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", quiet=True))


def test_a_hook_that_fails_as_the_run_stops_loses_no_iteration(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", after(3, lambda: (signal.raise_signal(signal.SIGINT), 1 / 0)))
    assert saved(tmp_path / "run") == [3]
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", quiet=True))


@pytest.mark.parametrize("every", [None, 2])
def test_lines_past_the_checkpoint_are_not_doubled(tmp_path, unbroken, every):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", after(3, lambda: 1 / 0), checkpoint_every=every)
    assert saved(tmp_path / "run") == ([2] if every else [])
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"iteration": 4, "rew')
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", quiet=True))


@pytest.mark.parametrize("name", ["state.json", "tensors.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-4] + b"7" + data[-3:], None]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, unbroken, name, damage, capsys):
    train(tmp_path / "run", iterations=3, checkpoint_every=1)
    assert saved(tmp_path / "run") == [2, 3]
    file = tmp_path / "run/checkpoints/000003" / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=4))
    assert "damaged checkpoint" in capsys.readouterr().out


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, unbroken, monkeypatch):
    def disk_full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        fill = after(3, lambda: patch.setattr(checkpoints, "save_file", disk_full))
        train(tmp_path / "run", fill, checkpoint_every=1, keep_checkpoints=1)
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["000002", "inputs.json"]
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", quiet=True))


def test_a_newer_format_is_refused_and_left_alone(unbroken):
    file = unbroken.path / "checkpoints/000004/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade alignrl"):
        alignrl.resume(unbroken.path, quiet=True)
    assert len(unbroken.metrics) == 4 and unbroken.finished


def test_a_finished_run_whose_checkpoints_are_gone_is_not_trained_over(unbroken):
    shutil.rmtree(unbroken.path / "checkpoints/000004")
    with pytest.raises(UserError, match="no usable checkpoint"):
        alignrl.resume(unbroken.path, iterations=5, quiet=True)
    assert len(unbroken.metrics) == 4 and unbroken.finished


def test_a_resume_cannot_change_what_is_learned(unbroken):
    with pytest.raises(UserError, match=r"cannot change algorithm\.epochs"):
        alignrl.resume(unbroken.path, algorithm={"epochs": 1}, quiet=True)


def test_a_changed_plugin_file_is_reloaded_and_reported(tmp_path, capsys):
    plugin = tmp_path / "mine.py"
    shutil.copy(bandit.__file__, plugin)
    alignrl.train(task="bandit", plugins=[plugin], iterations=1, out=tmp_path / "run", quiet=True)
    plugin.write_text(plugin.read_text().replace("scores=actions.float()", "scores=actions.float() * 0 + 7"))
    assert alignrl.resume(tmp_path / "run", iterations=2).metrics[1]["reward"] == 14
    assert "mine.py has changed" in capsys.readouterr().out


def test_an_object_that_the_config_cannot_hold_is_asked_for_again(tmp_path, cli):
    task = {"name": "bandit", "notes": object()}
    train(tmp_path / "run", task=task, iterations=1)
    status, _, error = cli("resume", tmp_path / "run")
    assert status == 2 and "task.notes was a Python object" in error
    assert len(alignrl.resume(tmp_path / "run", task=task, iterations=2, quiet=True).metrics) == 2


def test_an_unregistered_component_resumes_when_passed_again(tmp_path, unbroken):
    objects = {"task": bandit.Bandit(), "value": bandit.Constant}
    alignrl.train(algorithm=OPTIONS, iterations=2, out=tmp_path / "run", quiet=True, **objects)
    with pytest.raises(UserError, match="task was a Python object"):
        alignrl.resume(tmp_path / "run")
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=4, quiet=True, **objects))


def test_state_round_trips_through_safetensors_and_json(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    tensors = {"a": shared, "view": shared.T, "again": shared, 3: [np.arange(3), torch.zeros(0), torch.tensor(True)]}
    plain = {"tensor": "0", "big": 2**127, "none": None, (1, 2): -np.inf}
    Checkpoints(tmp_path).save(1, {"tensors": tensors, "plain": plain}, keep=1)
    loaded = Checkpoints(tmp_path).load(print).state
    assert_close(loaded["tensors"], tensors)
    assert loaded["plain"] == plain


def test_rows_come_back_from_the_config_as_they_were_or_are_asked_for(tmp_path):
    train(tmp_path / "nan", task={"name": "bandit", "notes": [{"answer": float("nan")}]}, iterations=1)
    assert len(alignrl.resume(tmp_path / "nan", iterations=2, quiet=True).metrics) == 2
    train(tmp_path / "tuple", task={"name": "bandit", "notes": [{"answer": ("a", "b")}]}, iterations=1)
    with pytest.raises(UserError, match=r"task\.notes was a Python object"):
        alignrl.resume(tmp_path / "tuple", quiet=True)


def test_a_failed_export_is_explained_and_resumes(tmp_path, unbroken):
    class Unwritable(bandit.Bandit):
        def export(self, folder):
            super().export(folder / "missing")

    with pytest.raises(RunError, match="resumes once that is fixed"):
        train(tmp_path / "run", task=Unwritable)
    assert saved(tmp_path / "run") == [4]
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", task="bandit", value="constant", quiet=True))
