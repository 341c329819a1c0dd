import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import alignrl
from alignrl import Need, UserError
from tests.gym.envs import Counter, Match, config, counters, started


def collect(source, steps, group_size=1, **overrides):
    with started(source, **overrides) as run:
        return run.task.collect(1, steps, group_size)


def rows(batch):
    """Each row's observations, with the final one last."""
    return [
        [*batch.observations[row, :length, 0].tolist(), float(batch.final_observations[row, 0])]
        for row, length in enumerate(batch.lengths)
    ]


class Five(alignrl.Value):
    """V = 5 at the counter's 3, and 0 elsewhere."""

    def network(self, run, outputs):
        return torch.nn.Linear(1, outputs)

    def predict(self, features):
        return 5.0 * (features[..., 0] == 3) + 0 * super().predict(features)


@pytest.mark.parametrize(("ending", "last_target"), [("truncated", 5.5), ("terminated", 1.0)])
def test_truncation_bootstraps_termination_does_not_and_the_trace_stops_at_both(ending, last_target, tmp_path):
    targets = []

    class Recording(Five):
        def loss(self, predicted, batch):
            targets.extend(batch.targets.flatten().tolist())
            return super().loss(predicted, batch)

    loop = {"batch_size": 6, "epochs": 1, "minibatches": 1}
    source = config(Counter, loop, env_kwargs={"ending": ending}, gamma=0.9, num_envs=1)
    alignrl.train(source, value=Recording, advantage={"lam": 1.0}, iterations=1, out=tmp_path / "run", quiet=True)
    episode = [1 + 0.9 * (1 + 0.9 * last_target), 1 + 0.9 * last_target, last_target]
    assert targets == pytest.approx(episode * 2)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_transition_spans_a_reset_in_any_autoreset_mode(mode, ending):
    with started(config(lambda: counters(mode, (3, 4), ending))) as run:
        rollouts = [run.task.collect(iteration, 8, 1) for iteration in range(1, 8)]
    for batch in (rollout.batch for rollout in rollouts):
        for row, terminated in zip(rows(batch), batch.terminated.tolist(), strict=True):
            assert np.diff(row).tolist() == [1] * (len(row) - 1) and row[-1] <= 4
            assert not terminated or (ending == "terminated" and row[-1] >= 3)
        assert batch.scores[batch.mask].eq(1).all()
    assert any(rollout.batch.terminated.any() for rollout in rollouts) == (ending == "terminated")
    assert all(3 <= rollout.metrics["reward"] == rollout.metrics["length"] <= 4 for rollout in rollouts)
    assert sum(rollout.metrics["episodes"] for rollout in rollouts) == (12 if mode == AutoresetMode.NEXT_STEP else 16)


def test_a_reused_observation_buffer_is_copied_and_episodes_go_on_across_batches():
    with started(config(Counter, num_envs=1)) as run:
        first, second = (run.task.collect(iteration, 5, 1).batch for iteration in (1, 2))
    assert rows(first) == [[0, 1, 2, 3], [0, 1, 2]]
    assert rows(second) == [[2, 3], [0, 1, 2, 3], [0, 1]]
    assert second.terminated.tolist() == [True, True, False]


@pytest.mark.parametrize("env", [lambda: Counter(ending="never"), lambda: counters("NextStep", (3,), "never")])
def test_an_endless_episode_is_truncated_at_the_default_cap(env):
    said = []
    with started(config(env, num_envs=1, eval_episodes=1), said.append) as run:
        batch = run.task.collect(1, 1005, 1).batch
        assert run.task.evaluate()["length"] == 1000
    assert batch.lengths.tolist() == [1000, 5] and not batch.terminated.any()
    assert batch.final_observations[0] == 1000
    assert len(said) == 1 and "task.max_episode_steps" in said[0]


@pytest.mark.parametrize(
    ("env", "asked", "cap"),
    [
        ("CartPole-v1", None, 500),
        ("CartPole-v1", 2000, 2000),
        (lambda: gym.wrappers.TimeLimit(Counter(), 5000), None, 5000),
        (lambda: gym.make_vec("CartPole-v1", 2), None, 500),
        (lambda: gym.make_vec("Pendulum-v1", 2, "sync"), None, 200),
    ],
)
def test_the_cap_is_the_environments_own_limit_unless_set(env, asked, cap):
    with started(config(env, max_episode_steps=asked)) as run:
        assert run.task.horizon == cap


def test_a_longer_cap_replaces_the_registered_limit():
    assert collect(config("Pendulum-v1", max_episode_steps=210, num_envs=1), 211).batch.lengths.tolist() == [210, 1]


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [(0, np.array([np.nan], np.float32), "observation that is not finite"), (1, np.inf, "reward inf")],
)
def test_a_bad_number_is_an_error_that_names_the_step(place, value, message, vectorised):
    class Broken(Counter):
        def step(self, action):
            result = list(super().step(action))
            if self.buffer[0] == 2:
                result[place] = value
            return tuple(result)

    with pytest.raises(UserError, match=f"{message}.* at step 2 "):
        collect(config((lambda: gym.vector.SyncVectorEnv([Broken])) if vectorised else Broken), 64)


@pytest.mark.parametrize(
    ("methods", "vectorised", "message"),
    [
        ({"step": lambda self, action: 1 / 0}, False, "at step 1 .*ZeroDivisionError.*test_collecting.py, line"),
        ({"step": lambda self, action: 1 / 0}, True, "at step 1 .*ZeroDivisionError"),
        ({"reset": lambda self: [0]}, False, "failed on reset.*seed"),
        ({"reset": lambda self: [0]}, True, "failed on reset.*seed"),
        ({"step": lambda self, action: None}, False, "step must return .* not None"),
        ({"step": lambda self, action: ([0], 0, False, {})}, False, "step must return"),
        ({"step": lambda self, action: ([0], 0, np.ones(2) > 0, False, {})}, False, "step must return"),
        ({"step": lambda self, action: ([0], np.ones(2), False, False, {})}, False, "not a finite number"),
    ],
)
def test_an_env_that_fails_or_breaks_the_interface_is_explained(methods, vectorised, message):
    broken = type("Broken", (Counter,), methods)
    with pytest.raises(UserError, match=message):
        collect(config((lambda: gym.vector.SyncVectorEnv([broken])) if vectorised else broken), 8)


def test_a_reward_may_be_an_array_of_one_number():
    class Boxed(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 2 * observation, *rest

    assert collect(config(Boxed, num_envs=1), 3).batch.scores.tolist() == [[2, 4, 6]]


def test_an_observation_of_the_wrong_shape_is_explained():
    class Wide(Counter):
        observation_space = spaces.Box(0, 9, (2,))

    with pytest.raises(UserError, match=r"does not fit Box.* on reset"):
        collect(config(Wide), 8)


def test_the_env_gets_the_clipped_action_and_the_batch_the_sampled_one(tmp_path):
    loop = {"batch_size": 64, "learning_rate": 0, "epochs": 2, "minibatches": 2}
    source = config(lambda: Counter(action_space=spaces.Box(-0.1, 0.1, (2,))), loop, num_envs=1)
    with started(source) as run:
        batch = run.task.collect(1, 64, 1).batch
        sampled, received = batch.actions[batch.mask], np.array(run.task.envs.envs[0].received)
        metrics = run.algorithm.iterate(2).metrics
    assert sampled.abs().max() > 1
    np.testing.assert_array_equal(received, sampled.clamp(-0.1, 0.1).numpy())
    assert metrics["step_kl"] == pytest.approx(0, abs=1e-7) and metrics["clip_fraction"] == 0


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), 6),
        (spaces.MultiBinary([1, 2]), 4),
    ],
)
def test_every_valid_action_is_taken_and_no_other(space, count):
    with started(config(lambda: Counter(action_space=space), {"batch_size": 128, "epochs": 1}, num_envs=1)) as run:
        run.algorithm.iterate(1)
        assert len({str(action) for action in run.task.envs.envs[0].received}) == count


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gym.make_vec("CartPole-v1", 3)])
def test_a_group_is_whole_episodes_from_one_start(env):
    batch = collect(config(env, num_envs=3), 400, group_size=4).batch
    groups = batch.group.unique()
    assert batch.mask.sum() >= 400 and batch.terminated.all() and len(groups) >= 6
    starts = [batch.observations[batch.group == group, 0] for group in groups]
    assert all(len(start) == 4 and len(start.unique(dim=0)) == 1 for start in starts)
    assert len(torch.cat(starts).unique(dim=0)) == len(groups)
    assert len(batch.lengths[batch.group == 0].unique()) > 1


def test_a_group_advantage_learns_without_a_critic(tmp_path):
    class Centred(alignrl.Advantage):
        needs = {Need.GROUPS, Need.EPISODES}

        def estimate(self, batch):
            returns, peers = batch.rewards.sum(1), (batch.group[:, None] == batch.group).float()
            return (returns - peers @ returns / peers.sum(1))[:, None].expand_as(batch.rewards)

    source = config(Match, {"batch_size": 64, "group_size": 4, "epochs": 4, "minibatches": 1}, eval_episodes=20)
    run = alignrl.train(source, advantage=Centred, iterations=4, out=tmp_path / "run", quiet=True)
    assert run.summary["reward"] == 1 and "value" not in run.config


def test_the_reference_is_the_starting_policy():
    with started(config("Pendulum-v1", {"batch_size": 64, "kl_coef": 0.1})) as run:
        batch = run.task.collect(1, 16, 1).batch
        before = run.task.score(batch, set()).logprobs.detach()
        assert run.algorithm.iterate(1).metrics["kl"] == pytest.approx(0, abs=1e-5)
        torch.testing.assert_close(run.task.reference_logprobs(batch), before)
        assert not torch.allclose(run.task.score(batch, set()).logprobs, before, atol=1e-3)


def test_scaled_rewards_are_learned_from_and_raw_returns_are_reported():
    rollout = collect(config(Counter, num_envs=1, reward_scale=0.5), 3)
    assert rollout.batch.scores.tolist() == [[0.5] * 3] and rollout.metrics["reward"] == 3


@pytest.mark.parametrize("vectorization", ["sync", "vector_entry_point"])
def test_a_vector_env_plays_again_from_any_start_of_a_rollout(vectorization):
    source = config(lambda: gym.make_vec("CartPole-v1", 3, vectorization), {"group_size": 2})
    with started(source) as run:
        first = run.task.collect(1, 300, 2)
        ids = [4, 0, 2, 4, 3]
        again = run.task.collect_from(1, [first.starts[group] for group in ids], 2).batch
    openings = dict(zip(first.batch.group.tolist(), first.batch.observations[:, 0].tolist(), strict=True))
    assert again.observations[:, 0].tolist() == [openings[group] for group in ids for _ in range(2)]


def test_a_start_is_the_seed_of_a_reset():
    with started(config("CartPole-v1", num_envs=2)) as run:
        batch = run.task.collect_from(1, [7, 0, 3]).batch
        with pytest.raises(UserError, match="integer from 0 up, not -1"):
            run.task.collect_from(1, [-1])
    assert batch.observations[:, 0].tolist() == [gym.make("CartPole-v1").reset(seed=s)[0].tolist() for s in (7, 0, 3)]


def test_the_draws_of_one_iteration_see_one_scale_of_observations():
    with started(config("CartPole-v1", normalize_observations=True)) as run:
        means = []
        for iteration in (1, 1, 2):
            run.task.collect(iteration, 64, 1)
            means.append(run.task.normalizer.mean.tolist())
    assert means[0] == means[1] != means[2]
