"""However a run is asked to stop, its last whole iteration is saved."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from signal import SIGINT, SIGTERM, raise_signal

import pytest

import alignrl
from alignrl.run import checkpoints
from alignrl.system import stopping
from tests import bandit
from tests.core.judged import Judged
from tests.core.training.test_resume import after, saved
from tests.runs import assert_same_run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork, SIGHUP and terminals")
HANG_SECONDS = 60


def paying(action=lambda: None):
    def reward(prompts, completions):
        if completions == [3]:
            action()
        return [1.0]

    return reward


def train(out, action=lambda: None, task=Judged, **changes):
    return alignrl.train(task=task, reward=paying(action), out=out, quiet=True, **changes)


@pytest.fixture
def goes_on_exactly(tmp_path):
    def check(iteration, task=Judged):
        assert saved(tmp_path / "run") == [iteration]
        resumed = alignrl.resume(tmp_path / "run", task=task, value=bandit.Constant, reward=paying(), quiet=True)
        assert_same_run(train(tmp_path / "unbroken"), resumed)

    return check


def hang(*signals):
    for number in signals:
        raise_signal(number)
    time.sleep(HANG_SECONDS)
    pytest.fail("Nothing ended the wait.")


def swallow():
    with suppress(BaseException):
        hang(SIGINT, SIGINT)


@pytest.mark.parametrize("action", [lambda: hang(SIGINT, SIGINT), lambda: hang(SIGTERM, SIGINT), swallow])
def test_a_second_signal_leaves_a_hanging_reward_and_saves(tmp_path, goes_on_exactly, action):
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved after iteration 2"):
        train(tmp_path / "run", action)
    goes_on_exactly(2)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_one_signal_is_enough_in_the_end(tmp_path, goes_on_exactly, monkeypatch, name):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved"):
        train(tmp_path / "run", lambda: hang(getattr(signal, name)))
    goes_on_exactly(2)


def in_the_update(action):
    class Interrupted(Judged):
        def collect(self, iteration, *sizes):
            rollout = super().collect(iteration, *sizes)
            if iteration == 3:
                action()
            return rollout

    return Interrupted


@pytest.mark.parametrize("names", [["SIGINT"] * 2, ["SIGTERM"] * 2, ["SIGTERM", *["SIGHUP"] * 3]])
def test_signals_that_come_together_still_let_an_update_finish(tmp_path, goes_on_exactly, names):
    task = in_the_update(lambda: [raise_signal(getattr(signal, name)) for name in names])
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved after iteration 3"):
        train(tmp_path / "run", task=task)
    goes_on_exactly(3)


def test_an_iteration_that_hangs_elsewhere_is_ended_and_never_saved_half_done(tmp_path, goes_on_exactly, monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt, match="from the last checkpoint"):
        train(tmp_path / "run", task=in_the_update(lambda: hang(SIGINT, SIGINT)), checkpoint_every=2)
    goes_on_exactly(2)


def test_no_signal_cuts_a_checkpoint_short(tmp_path, goes_on_exactly, monkeypatch):
    def save_file(*arguments, write=checkpoints.save_file):
        for _ in range(4):
            raise_signal(SIGINT)
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="Stopped and saved"):
        patch.setattr(checkpoints, "save_file", save_file)
        train(tmp_path / "run", checkpoint_every=2)
    goes_on_exactly(2)


def test_under_nohup_a_hang_up_stops_nothing(tmp_path):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(tmp_path, plugins=[after(2, lambda: raise_signal(signal.SIGHUP))]).finished
    finally:
        signal.signal(signal.SIGHUP, usual)


@pytest.mark.parametrize("waits", [False, True], ids=["at once", "once it runs"])
def test_a_rewards_child_ends_when_it_is_terminated(tmp_path, waits):
    context, codes = multiprocessing.get_context("fork"), []

    def start_and_terminate():
        for _ in range(3):
            running = context.Event()
            child = context.Process(target=lambda event: (event.set(), time.sleep(HANG_SECONDS)), args=[running])
            child.start()
            assert not waits or running.wait(HANG_SECONDS)
            child.terminate()
            child.join()
            codes.append(child.exitcode)

    assert train(tmp_path, start_and_terminate).finished and codes == [-SIGTERM] * 3
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
@pytest.mark.parametrize("run_gets_it", [False, True], ids=["alone", "with the run"])
def test_an_environments_worker_outlives_only_a_signal_that_stops_the_run(tmp_path, name, run_gets_it):
    context, number, codes = multiprocessing.get_context("fork"), getattr(signal, name), []
    ours, theirs = context.Pipe()

    class WithWorker(Judged):
        def setup(self, run):
            super().setup(run)
            self.worker = context.Process(target=lambda: (theirs.send("ready"), theirs.recv()))
            self.worker.start()

        def collect(self, iteration, *sizes):
            if iteration == 4:
                ours.recv()
                if run_gets_it:
                    raise_signal(number)
                os.kill(self.worker.pid, number)
                ours.send("done")
                self.worker.join()
                codes.append(self.worker.exitcode)
            return super().collect(iteration, *sizes)

    usual = signal.signal(number, signal.SIG_DFL)
    with suppress(KeyboardInterrupt):
        train(tmp_path, task=WithWorker)
    signal.signal(number, usual)
    assert codes == [0 if run_gets_it else -number] and saved(tmp_path) == [4]


def test_scores_are_not_trusted_once_a_signal_may_have_ended_the_rewards_process(tmp_path, goes_on_exactly):
    def run_a_program():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
            raise_signal(SIGINT)

    with pytest.raises(KeyboardInterrupt, match="Stopped and saved after iteration 2"):
        train(tmp_path / "run", run_a_program)
    goes_on_exactly(2)


def test_ctrl_c_ends_a_child_in_which_a_reward_hangs(tmp_path):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=time.sleep, args=[HANG_SECONDS])

    def hang_in_a_child():
        child.start()
        os.kill(child.pid, SIGINT)
        hang(SIGINT)

    usual = signal.signal(SIGINT, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved after iteration 2"):
        train(tmp_path, hang_in_a_child)
    signal.signal(SIGINT, usual)
    child.join()
    assert child.exitcode == -SIGINT


TALKATIVE = """
import sys
from tests.bandit import Bandit

class Talkative(Bandit):
    name = "talkative"

    def collect(self, iteration, *sizes):
        print("waiting" if iteration == 3 else "collecting", flush=True)
        if iteration == 3:
            sys.stdin.read()
            print("to nobody", flush=True)
        return super().collect(iteration, *sizes)
"""


WITH_WORKERS = """
import multiprocessing, os, signal
import gymnasium as gym

class Interrupted(gym.Wrapper):
    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        if self.steps == 600:  # past the first evaluation, and within the first iteration
            os.killpg(0, signal.SIGINT)
        return super().step(action)

def make():
    return gym.vector.AsyncVectorEnv([lambda: Interrupted(gym.make("CartPole-v1"))])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned elsewhere")
@pytest.mark.parametrize("choice", ["", "multiprocessing.set_start_method('fork')"], ids=["default", "chosen"])
def test_the_command_line_saves_after_a_ctrl_c_that_reaches_the_workers_of_a_users_file(tmp_path, choice):
    (tmp_path / "env.py").write_text(WITH_WORKERS + choice)
    command = [sys.executable, "-m", "alignrl", "train", "cartpole-ppo", "--out", "run"]
    command += ["task.env=env.py:make", "task.eval_episodes=1"]
    run = subprocess.run(command, cwd=tmp_path, start_new_session=True, capture_output=True, text=True)
    assert saved(tmp_path / "run") == [1], run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"], ids=["a pipe", "a terminal"])
def test_a_run_is_saved_though_its_output_has_no_reader(tmp_path, pytestconfig, name):
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    (tmp_path / "run.toml").write_text('task = "talkative"\nplugins = ["talkative.py"]')
    reader, writer = os.pipe() if name == "SIGINT" else os.openpty()
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    command = [sys.executable, "-m", "alignrl", "train", tmp_path / "run.toml", "--out", tmp_path / "run"]
    with subprocess.Popen(
        command, cwd=pytestconfig.rootpath, stdin=subprocess.PIPE, stdout=writer, stderr=writer
    ) as run:
        signal.signal(signal.SIGHUP, usual)
        os.close(writer)
        with os.fdopen(reader, "rb") as output:
            assert any(b"waiting" in line for line in output)
        run.send_signal(getattr(signal, name))
    assert run.returncode == 1 and saved(tmp_path / "run") == [3] and (tmp_path / "run/report.html").exists()
