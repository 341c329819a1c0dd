"""`alignrl preview` on runs that write no text."""

import time

import pytest

import alignrl

NOW = [0.0]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn", "cliff-walking", "gridworld", "toy"])
def test_a_sound_recipe_is_ready(cli, recipe):
    status, output, _ = cli("preview", recipe, *["iterations=2"] * (recipe != "gridworld"))
    assert status == 0 and "\nVerdict: ready." in output


def test_an_environment_whose_goal_is_never_reached_is_doubtful():
    found = alignrl.preview("cartpole-ppo", task={"env": "MountainCar-v0"}, iterations=1, quiet=True)
    assert found.verdict == "doubtful" and "Every step paid -1" in found.problems["equal rewards"].text


def test_a_planner_with_too_few_sweeps_is_broken():
    found = alignrl.preview("gridworld", iterations=2, quiet=True)
    assert (found.verdict, found.options) == ("broken", ["iterations"])


class Clocked(alignrl.Algorithm):
    """Its first iteration takes 50 s of a clock of its own, each later one 1 s, and an evaluation 7 s."""

    name = "clocked"
    evaluates_start = True
    converges_at: int = 0
    fails: bool = False

    def iterate(self, iteration):
        if self.fails:
            raise alignrl.RunError("It diverged.")
        NOW[0] += 50 if iteration == 1 else 1
        return alignrl.Iteration({"reward": 1.0}, done=iteration == self.converges_at)

    def evaluate(self):
        NOW[0] += 7
        return {}


@pytest.mark.parametrize(
    ("converges_at", "eval_every", "seconds"),
    [(0, 0, 50 + 999 + 14), (0, 100, 50 + 999 + 14 + 70), (2, 0, 50 + 1 + 14)],
)
def test_the_time_counts_a_slow_start_once(monkeypatch, converges_at, eval_every, seconds):
    monkeypatch.setattr(time, "perf_counter", lambda: NOW[0])
    found = alignrl.preview(
        "gridworld", algorithm=Clocked(converges_at=converges_at), iterations=1000, eval_every=eval_every, quiet=True
    )
    assert found.seconds == seconds


def test_a_run_that_fails_at_once_is_broken():
    found = alignrl.preview("gridworld", algorithm=Clocked(fails=True), quiet=True)
    assert found.verdict == "broken" and "It diverged." in found.problems["fails"].text
