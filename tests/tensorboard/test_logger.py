import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alignrl
from alignrl_tensorboard.logger import Logger
from tests.bandit import Bandit, Constant


def read(folder):
    """What TensorBoard's own reader makes of the folder."""
    return EventAccumulator(str(folder / "tensorboard")).Reload()


def test_the_curves_equal_the_log_across_a_resume_that_repeats_iterations(tmp_path):
    def crash(metrics):
        if metrics["iteration"] == 6:
            raise ZeroDivisionError

    options = {"task": Bandit, "value": Constant, "quiet": True}
    plugins = [SimpleNamespace(alignrl_iteration_finished=crash)]
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        alignrl.train(out=tmp_path, iterations=7, checkpoint_every=3, plugins=plugins, **options)
    assert [event.step for event in read(tmp_path).Scalars("reward")][:5] == [1, 2, 3, 4, 5]
    assert set(threading.enumerate()) <= threads, "the failed run left its writer open"

    time.sleep(1)  # TensorBoard reads files in the order of their names, which hold the time in seconds
    run = alignrl.resume(tmp_path, **options)
    events = read(tmp_path)
    for name in ("reward", "seconds"):
        assert [event.step for event in events.Scalars(name)] == [1, 2, 3, 4, 5, 6, 7]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([line[name] for line in run.metrics])
    assert events.Scalars("evaluation/reward")[-1].value == pytest.approx(run.summary["reward"])


def test_validation_has_curves_of_its_own(tmp_path):
    run = alignrl.train("toy", iterations=4, eval_every=2, out=tmp_path, quiet=True)
    curve = {event.step: event.value for event in read(tmp_path).Scalars("validation/reward")}
    assert {2, 4} <= curve.keys()
    assert curve == pytest.approx({line["iteration"]: line["reward"] for line in run.validation})


def test_samples_are_code_blocks_so_that_markdown_stays_text(tmp_path):
    sample = {"prompt": "a\n\n# b", "completion": "```\r![x](y)", "reward": 1}
    with closing(Logger(tmp_path / "tensorboard", 0)) as logger:
        logger.add_iteration({"iteration": 1, "seconds": 1.0, "kl": None}, [sample])
    [event] = read(tmp_path).Tensors("samples/text_summary")
    rule, _, *lines = event.tensor_proto.string_val[0].decode().splitlines()
    assert rule == "---" and all(line.startswith("    ") for line in lines) and "![x](y)" in lines[-1]


def test_only_quick_iterations_of_long_runs_are_thinned(tmp_path):
    with closing(Logger(tmp_path / "tensorboard", 0)) as logger:
        for step, seconds in [(1000, 1e-4), (1001, 1e-4), (1002, 1.0), (1100, 1e-4)]:
            logger.add_iteration({"iteration": step, "seconds": seconds}, [])
    assert [event.step for event in read(tmp_path).Scalars("seconds")] == [1000, 1002, 1100]


def test_nothing_is_written_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("alignrl_tensorboard.plugin.find_spec", lambda name: None)
    assert alignrl.train(task=Bandit, iterations=1, out=tmp_path, quiet=True).finished
    assert not (tmp_path / "tensorboard").exists()


def test_a_folder_that_cannot_be_made_stops_the_run_with_a_message(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(alignrl.RunError, match="Cannot write in"):
        Logger(tmp_path / "taken" / "tensorboard", 0)
