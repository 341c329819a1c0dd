"""A subclass of the loop chooses how its batch is collected, on any task."""

import pytest
import torch

import alignrl
from alignrl_policy_gradient import PPO
from tests.gym.envs import started
from tests.policy_gradient.collectors import Curriculum, Dynamic, ReMax, total_scores
from tests.runs import assert_same_run, untimed

TASKS = {
    "mdp": {"name": "mdp", "env": "small-gridworld", "max_episode_steps": 12, "num_envs": 2},
    "cartpole": {
        "name": "gym",
        "env": "CartPole-v1",
        "num_envs": 2,
        "eval_episodes": 1,
        "normalize_observations": True,
    },
    "toy": {"name": "toy", "eval_samples": 2},
}
SMALL = {"batch_size": 8, "epochs": 2, "minibatches": 2}
on_every_task = pytest.mark.parametrize("task", TASKS)


def tables(task, loop, **options):
    return {"task": TASKS[task], "algorithm": {"name": loop, **SMALL, **options}}


def train(folder, source, iterations=3):
    return alignrl.train(source, iterations=iterations, device="cpu", out=folder, quiet=True)


def spy_on_draws(run):
    draws, collect = [], run.task.collect
    run.task.collect = lambda *arguments: draws.append(collect(*arguments)) or draws[-1]
    return draws


@on_every_task
@pytest.mark.parametrize("loop", [Dynamic, ReMax, Curriculum])
def test_a_loop_with_its_own_collection_resumes_exactly(tmp_path, task, loop):
    source = tables(task, loop, group_size=2)
    unbroken = train(tmp_path / "unbroken", source)
    assert all(line["updates"] for line in unbroken.metrics)
    stopped = train(tmp_path / "resumed", source, iterations=2)
    objects = {"algorithm": loop} | ({"advantage": loop.defaults(None, {})["advantage"]} if loop is ReMax else {})
    assert_same_run(alignrl.resume(stopped.path, iterations=3, quiet=True, **objects), unbroken)


@on_every_task
def test_dynamic_sampling_trains_on_what_it_kept_and_logs_what_it_sampled(task):
    with started(tables(task, Dynamic, group_size=2, wanted=5)) as run:
        draws, trained, estimate = spy_on_draws(run), [], run.algorithm.estimate
        run.algorithm.estimate = lambda batch, means: trained.append(batch) or estimate(batch, means)
        metrics = run.algorithm.iterate(1).metrics
    [batch], sampled = trained, torch.cat([total_scores(drawn.batch) for drawn in draws])
    assert len({str(drawn.batch.actions.tolist()) for drawn in draws}) == len(draws) > 1
    groups = [total_scores(batch)[batch.group == group].tolist() for group in batch.group.unique()]
    assert [len(set(scores)) for scores in groups] == [len(scores) for scores in groups] == [2] * 5
    assert metrics["steps"] == sum(int(drawn.batch.mask.sum()) for drawn in draws)
    assert metrics["reward"] == pytest.approx(float(sampled.mean()), abs=1e-5)
    assert metrics["kept"] == 10 / len(sampled) < 1
    assert metrics["kept_reward"] == pytest.approx(float(total_scores(batch).mean()), abs=1e-5)


@on_every_task
def test_a_greedy_draw_changes_nothing_in_the_run(tmp_path, task):
    class Peeks(PPO):
        def collect(self, iteration):
            self.run.task.collect_from(iteration, [0, 1, 0], greedy=True)
            rollout = super().collect(iteration)
            self.run.task.collect_from(iteration, [1], greedy=True)
            return rollout

    plain, peeking = (train(tmp_path / loop.__name__, tables(task, loop)) for loop in (PPO, Peeks))
    assert untimed(plain) == untimed(peeking)
    assert plain.summary["reward"] == peeking.summary["reward"]


@on_every_task
def test_a_group_is_played_again_from_its_start(task):
    def opening(batch, group):
        first = batch.observations[batch.group == group][0]
        return first[first >= 0].tolist() if task == "toy" else first[0].tolist()

    with started(tables(task, ReMax, group_size=2)) as run:
        first = run.task.collect(1, 40, 2)
        ids = list(first.starts)[::-1]
        again, greedy = (run.task.collect_from(1, [first.starts[i] for i in ids], 3, greedy=g) for g in (False, True))
    assert len({str(opening(first.batch, group)) for group in ids}) > 1
    for rollout in (again, greedy):
        assert rollout.batch.group.tolist() == [place for place in range(len(ids)) for _ in range(3)]
        assert [opening(rollout.batch, place) for place in range(len(ids))] == [opening(first.batch, i) for i in ids]
    assert torch.equal(greedy.batch.actions[::3], greedy.batch.actions[1::3])
    assert not torch.equal(again.batch.actions[::3], again.batch.actions[1::3])


@on_every_task
@pytest.mark.parametrize("how", ["dropped", "no starts"])
def test_an_empty_rollout_makes_no_update(task, how):
    class Empty(PPO):
        def collect(self, iteration):
            if how == "no starts":
                return self.run.task.collect_from(iteration, [], 2)
            rollout = super().collect(iteration)
            return rollout.select(rollout.batch.group < 0, self.run.processes)

    said = []
    with started(tables(task, Empty, group_size=2, kl_coef=0.1), said.append) as run:
        before = [weight.clone() for weight in run.task.parameters()]
        result = run.algorithm.iterate(1)
        assert all(map(torch.equal, before, run.task.parameters(), strict=True))
    assert (result.metrics["updates"], result.metrics["kl"], result.samples) == (0, None, [])
    assert (result.metrics["steps"] > 0) == any("dropped every sample" in text for text in said) == (how == "dropped")


@pytest.mark.parametrize(
    ("loop", "options"), [(Dynamic, {"group_size": 4, "wanted": 8}), (ReMax, {}), (Curriculum, {"group_size": 8})]
)
def test_each_of_them_learns(tmp_path, loop, options):
    summary = train(tmp_path / "run", tables("mdp", loop, batch_size=128, **options), iterations=15).summary
    assert summary["reward"] > summary["before"]["reward"] + 2
