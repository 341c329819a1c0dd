"""What every tracker shares, with one that keeps its records in memory."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import alignrl
from alignrl_trackers import Tracker, sender
from tests.bandit import Bandit, Constant

BANDIT = {"task": Bandit, "value": Constant}


@pytest.fixture
def memory():
    class Memory(Tracker):
        name = "memory"

        def open(self, folder, config):
            return {record.counter: record.iteration for record in self.records}

        def send(self, records):
            for action in self.before_send:
                action()
            self.records.extend(records)

        def finish(self, outcome):
            self.outcomes.append(outcome)

        @classmethod
        def iterations(cls, counter="iteration"):
            return [record.iteration for record in cls.records if record.counter == counter]

    Memory.records, Memory.outcomes, Memory.before_send = [], [], []
    return Memory


def at_iteration(number, action):
    return [SimpleNamespace(alignrl_iteration_finished=lambda metrics: metrics["iteration"] == number and action())]


def test_an_outage_is_reported_once_and_loses_nothing(memory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sender, "PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(sender, "RETRY_SECONDS", 0.001)
    failures, recovered = [], threading.Event()

    def fail_three_times():
        if len(failures) < 3:
            failures.append(1)
            raise ConnectionError("no route")
        recovered.set()

    memory.before_send.append(fail_three_times)
    alignrl.train(**BANDIT, tracker=memory, out=tmp_path, plugins=at_iteration(3, lambda: recovered.wait(60)))
    shown = " ".join("".join(capsys.readouterr()).split())
    assert shown.count("ConnectionError: no route") == 1 and "not up to date" not in shown
    assert memory.iterations() == [1, 2, 3, 4] and memory.outcomes == ["finished"]


def test_a_tracker_that_stays_down_costs_nothing_and_a_resume_sends_the_rest(memory, tmp_path, capsys):
    memory.before_send.append(lambda: 1 / 0)
    run = alignrl.train(**BANDIT, tracker=memory, out=tmp_path / "tracked")
    assert "not up to date" in " ".join("".join(capsys.readouterr()).split())
    assert run.summary["policy"] == alignrl.train(**BANDIT, out=tmp_path / "plain", quiet=True).summary["policy"]
    memory.before_send.clear()
    for _ in range(2):
        alignrl.resume(run.path, **BANDIT, tracker=memory, quiet=True)
        assert memory.iterations() == [1, 2, 3, 4] and memory.iterations("evaluation/iteration") == [4]


def test_a_tracker_that_hangs_is_left_behind(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 0.01)
    released = threading.Event()
    memory.before_send.append(released.wait)
    assert alignrl.train(**BANDIT, tracker=memory, out=tmp_path, quiet=True).finished
    assert not memory.records
    released.set()


@pytest.mark.parametrize(("error", "outcome"), [(ZeroDivisionError, "failed"), (KeyboardInterrupt, "stopped")])
def test_the_tracker_learns_how_a_run_ended(memory, tmp_path, error, outcome):
    def end():
        raise error

    with pytest.raises(error):
        alignrl.train(**BANDIT, tracker=memory, out=tmp_path, quiet=True, plugins=at_iteration(2, end))
    assert memory.outcomes == [outcome]


def test_a_resume_adds_a_tracker_and_removes_it(memory, tmp_path):
    alignrl.train(**BANDIT, out=tmp_path, quiet=True)
    alignrl.resume(tmp_path, **BANDIT, tracker=memory, iterations=5, quiet=True)
    run = alignrl.resume(tmp_path, **BANDIT, tracker=[], iterations=6, quiet=True)
    assert memory.iterations() == [1, 2, 3, 4, 5] and len(run.metrics) == 6 and "tracker" not in run.config


def test_a_tracker_that_cannot_start_says_how_to_go_on(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "open", lambda *_: 1 / 0)
    with pytest.raises(alignrl.UserError, match=r"(?s)'memory' could not start\. ZeroDivisionError.*tracker=\[\]"):
        alignrl.train(**BANDIT, tracker=memory, out=tmp_path, quiet=True)
    assert alignrl.resume(tmp_path, **BANDIT, tracker=[], quiet=True).finished


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_is_named_before_anything_loads(name, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, name, None)
    status, _, message = cli("train", "toy", f"tracker={name}", "--out", tmp_path / "run")
    assert status == 2 and f'".[{name}]"' in message and not (tmp_path / "run").exists()


def test_a_tracked_run_is_evaluated_without_the_extra(memory, tmp_path, monkeypatch):
    plugins = [SimpleNamespace(alignrl_trackers=lambda: [memory])]
    alignrl.train("toy", iterations=1, tracker="memory", plugins=plugins, out=tmp_path, quiet=True)
    monkeypatch.setattr(memory, "client", "absent")
    assert "reward" in alignrl.evaluate(tmp_path, plugins=plugins, quiet=True)
    with pytest.raises(alignrl.UserError, match="needs an extra"):
        alignrl.resume(tmp_path, plugins=plugins, quiet=True)


def test_one_tracker_twice_is_refused():
    with pytest.raises(alignrl.UserError, match="twice"):
        alignrl.configure("toy", tracker=["mlflow", "mlflow"])


@pytest.mark.slow
def test_a_run_without_a_tracker_imports_no_client(tmp_path):
    code = "import sys, alignrl; alignrl.train('toy', iterations=1); assert not {'wandb', 'mlflow'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
