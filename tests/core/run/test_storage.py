"""A disk with little room."""

import errno
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest

import alignrl
from alignrl import UserError
from alignrl.run import checkpoints
from tests import bandit
from tests.core.training.test_resume import after, saved, train
from tests.runs import assert_same_run

TASK = {"name": "bandit", "arms": 20_000}
MODEL = 4 * TASK["arms"]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Gives `tmp_path` room for some models. Only tensors count, and no checkpoint may overflow it."""

    def limit(models):
        def free():
            return int(models * MODEL) - sum(file.stat().st_size for file in tmp_path.glob("run/**/*.safetensors"))

        def save_file(*arguments, write=checkpoints.save_file):
            write(*arguments)
            assert free() >= 0

        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free()))
        monkeypatch.setattr(checkpoints, "save_file", save_file)

    return limit


def run_on(tmp_path, *plugins, **changes):
    return alignrl.train(task=TASK, out=tmp_path / "run", plugins=[bandit.__file__, *plugins], **changes)


def test_with_no_room_for_the_model_nothing_is_trained(tmp_path, disk):
    disk(0.9)
    with pytest.raises(UserError, match=r"has 72\.0 kB free, and the model needs 84\.0 kB"):
        run_on(tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("models", "kept"), [(2.5, []), (3.5, []), (5, [1]), (8, [3, 4])])
def test_the_model_is_exported_whatever_room_is_left_for_checkpoints(tmp_path, disk, capsys, models, kept):
    disk(models)
    run = run_on(tmp_path, checkpoint_every=1)
    assert run.finished and len(run.policy) == TASK["arms"] and saved(run.path) == kept
    before_training = capsys.readouterr().out.partition("iteration 1/4")[0]
    assert ("not for two checkpoints" in before_training) == (models < 7)


def test_a_stop_with_no_room_for_a_checkpoint_keeps_the_model(tmp_path, disk):
    disk(2.5)
    with pytest.raises(KeyboardInterrupt, match="no new checkpoint after iteration 2"):
        run_on(tmp_path, after(2, lambda: signal.raise_signal(signal.SIGINT)))
    assert alignrl.evaluate(tmp_path / "run", quiet=True)["iterations"] == 2
    assert alignrl.resume(tmp_path / "run", quiet=True).finished


def test_a_last_checkpoint_that_fails_costs_no_result(tmp_path, monkeypatch, capsys):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    unbroken = run_on(tmp_path / "roomy")
    monkeypatch.setattr(checkpoints, "save_file", disk_full)
    assert_same_run(unbroken, run_on(tmp_path))
    assert "No space left" in capsys.readouterr().out


def test_a_checkpoint_that_cannot_be_deleted_yet_stops_nothing(tmp_path, monkeypatch):
    def in_use(*_, **__):
        raise PermissionError(errno.EACCES, "The file is in use")

    unbroken = train(tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr("os.unlink", in_use)
        train(tmp_path / "run", iterations=3, checkpoint_every=1, keep_checkpoints=1)
    assert_same_run(unbroken, alignrl.resume(tmp_path / "run", iterations=4, quiet=True))
    assert saved(tmp_path / "run") == [4]


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="the system does not list mapped files")
@pytest.mark.parametrize("recipe", ["cliff-walking", "cartpole-ppo"])
def test_a_resumed_run_keeps_no_checkpoint_mapped(tmp_path, recipe):
    mapped = []
    look = after(2, lambda: mapped.extend(region.path for region in psutil.Process().memory_maps()))
    alignrl.train(recipe, iterations=1, task={"eval_episodes": 1}, out=tmp_path, quiet=True)
    alignrl.resume(tmp_path, iterations=2, plugins=[look], quiet=True)
    assert mapped and not [path for path in mapped if str(tmp_path / "checkpoints") in path]
