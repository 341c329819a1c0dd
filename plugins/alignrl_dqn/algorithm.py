"""Deep Q-learning."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from alignrl import (
    Algorithm,
    Component,
    Iteration,
    Metrics,
    Need,
    Optimizer,
    Setup,
    State,
    Task,
    UserError,
    configure,
    load_module_state,
    module_state,
)
from alignrl_dqn.options import DQNOptions
from alignrl_dqn.replay import Replay
from alignrl_gym import Categorical, EnvTask, Policy, Steps, weights_like, with_backward
from alignrl_tabular import double_q_target, q_learning_target

# How much of a round's sample is fetched at once, and how many rows of it the target network takes in one call.
NUMBERS_AT_ONCE = 2**20
ROWS_AT_ONCE = 512
VALUE_WEIGHTS = "value.safetensors"
DECAY_STEPS = 51_200


class DQN(DQNOptions, Algorithm):
    """Deep Q-learning: the value is a Q-network, fitted to replayed transitions with a fixed target network.

    Q(s, a) moves toward r + γ max_a' Q_target(s', a'). Mnih et al., 2015, "Human-level control through deep
    reinforcement learning".
    """

    name = "dqn"
    needs = {Need.ENVIRONMENT, Need.CRITIC}
    evaluates_start = True

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        # At a constant rate the greedy policy swings to the end. The fall has a fixed length, so a run can be extended.
        decay = {"schedule": "linear", "decay_iterations": -(-DECAY_STEPS // self.steps_per_iteration)}
        optimizer = {"learning_rate": 2e-3, "max_grad_norm": 10.0}
        return {
            "iterations": 50,
            "algorithm": optimizer if "schedule" in self.model_fields_set else optimizer | decay,
            "value": {"hidden": [128, 128], "activation": "relu", "init": "uniform"},
        }

    def verify(self, chosen: Mapping[str, Component]) -> None:
        if not isinstance(chosen["task"], EnvTask):
            raise UserError(f"DQN needs a task built on alignrl_gym.EnvTask, and '{chosen['task'].name}' is not.")
        if chosen["value"].options()["clip"] is not None:
            raise UserError("value.clip is for on-policy algorithms. DQN limits large errors with algorithm.huber.")

    def setup(self, run: Setup) -> None:
        super().setup(run)
        assert isinstance(run.task, EnvTask) and run.value is not None
        self.task, self.value = run.task, run.value
        if self.task.decode.count is None:
            raise UserError(f"DQN needs Discrete actions, and these are {self.task.decode.space}. Try ppo or trpo.")
        self.choice = Categorical(self.task.decode.count)
        self.value.build(run, self.choice.size)
        self.target = copy.deepcopy(self.value.module)
        self.optimizer = Optimizer(self, [(self.value.module.parameters(), self.value.learning_rate)], run)
        self.replay = Replay(self.replay_size, self.task.encode)

    @property
    def steps(self) -> int:
        return self.replay.added

    def epsilon(self, steps: Any) -> Any:
        """The chance of a random action after this many steps."""
        scheduled = np.interp(steps, [0, self.exploration_steps], [self.epsilon_start, self.epsilon_end])
        return np.where(steps < self.learning_starts, 1.0, scheduled)

    def action_values(self, observations: Tensor, network: nn.Module | None = None) -> Tensor:
        """`[..., actions]`, with the actions that a state does not offer ruled out."""
        features = self.task.features_of(observations, self.value.reads)
        return self.task.restricted((self.value.module if network is None else network)(features), observations)

    def iterate(self, iteration: int) -> Iteration:
        learning_rate = self.optimizer.schedule(iteration, self.run.settings.iterations)
        rng, end = self.run.rng("dqn", iteration), iteration * self.steps_per_iteration
        explorer = _Explorer(self, rng)
        figures: list[tuple[float, ...]] = []
        while (before := self.steps) < end:
            # The Q-network changes only in a round, so a copy made late is the copy that was due.
            next_round = (before // self.train_every + 1) * self.train_every
            self.replay.add(explorer.take(min(next_round, end) - before))
            if self.steps // self.sync_every > before // self.sync_every:
                load_module_state(self.target, module_state(self.value.module))
            if self.steps >= self.learning_starts:
                rounds = self.steps // self.train_every - before // self.train_every
                figures += self._train(rounds * self.gradient_steps, rng)

        metrics = self.task.episode_metrics() | {"kl": None, "steps": self.steps, "epsilon": self.epsilon(self.steps)}
        if figures:
            metrics |= zip(["value_loss", "grad_norm", "mean_q"], np.mean(figures, 0), strict=True)
        return Iteration(metrics | {"updates": len(figures), "learning_rate": learning_rate})

    def _train(self, updates: int, rng: np.random.Generator) -> list[tuple[float, ...]]:
        """Make some updates, and return the figures of those that were applied."""
        figures = []
        together = max(1, NUMBERS_AT_ONCE // (self.batch_size * self.task.encode.size))
        for done in range(0, updates, together):
            slots = rng.integers(len(self.replay), size=(min(together, updates - done), self.batch_size))
            sampled = self.replay.take(slots, self.run.device) | {"next_q": self._target_values(slots)}
            if not self.double:
                sampled["targets"] = self.targets(sampled)
            names = list(sampled) if self.double else ["observations", "actions", "targets"]
            for fields in zip(*(sampled[name].unbind() for name in names), strict=True):
                if (result := self._update(dict(zip(names, fields, strict=True)))) is not None:
                    figures.append(result)
        return figures

    @torch.no_grad()
    def _target_values(self, slots: Any) -> Tensor:
        """Q_target(s', ·). That network is fixed during a round, so each transition is valued once, in bulk."""
        distinct, places = np.unique(slots, return_inverse=True)
        reached = self.replay.take(distinct, self.run.device)["next_observations"]
        values = torch.cat([self.action_values(some, self.target) for some in reached.split(ROWS_AT_ONCE)])
        return values[torch.from_numpy(places)]

    @torch.no_grad()
    def targets(self, sampled: Mapping[str, Tensor]) -> Tensor:
        """What Q(s, a) is fitted to. `sampled["next_q"]` comes from the target network."""
        reward, next_q, terminated = sampled["rewards"], sampled["next_q"], sampled["terminated"]
        if not self.double:
            return torch.as_tensor(q_learning_target(reward, next_q, terminated, self.task.gamma))
        chooser = self.action_values(sampled["next_observations"])
        return torch.as_tensor(double_q_target(reward, next_q, chooser, terminated, self.task.gamma))

    def _update(self, sampled: Mapping[str, Tensor]) -> tuple[float, ...] | None:
        targets = self.targets(sampled) if self.double else sampled["targets"]
        features = self.task.features_of(sampled["observations"], self.value.reads)
        values, backward = with_backward(self.value.module, features)
        actions = sampled["actions"].unsqueeze(1)
        predicted = values.gather(1, actions).squeeze(1)
        # The Huber loss of an error e is s (e - s / 2), where its slope s is e, clipped.
        errors = predicted - targets
        slopes = errors if self.huber is None else errors.clamp(-self.huber, self.huber)
        loss = slopes.dot(errors.sub(slopes, alpha=0.5)).item() / self.batch_size
        backward(torch.zeros_like(values).scatter_(1, actions, slopes.unsqueeze(1) / self.batch_size))
        if (norm := self.optimizer.step(loss)) is None:
            return None
        return loss, norm, sum(predicted.tolist()) / self.batch_size

    def evaluate(self) -> Metrics:
        return self.task.assess(self.action_values, self.choice, greedy=True)

    def _policy(self) -> Policy:
        return Policy(self.task.encode, self.task.decode, self.value.module, self.choice, self.task.normalizer)

    def export(self, folder: Path) -> None:
        self.task.portable(self._policy(), self.action_values).save(folder)
        if self.task.numbered:  # that policy is a table, whatever network made it
            save_file({name: tensor.cpu() for name, tensor in self.value.state().items()}, folder / VALUE_WEIGHTS)

    def adopt(self, folder: Path) -> None:
        if self.task.numbered:
            self.value.load_state(weights_like(self.value.state(), folder / VALUE_WEIGHTS))
        else:
            self._policy().adopt(folder)

    @classmethod
    def load_policy(cls, folder: Path, task: type[Task]) -> Any:
        if Policy.is_self_contained(folder):
            return Policy.load(folder)
        # A plugin's own network: only its value can build it.
        with (
            torch.random.fork_rng(devices=[]),
            Setup(configure(folder.parent / "config.toml", device="cpu")).started() as run,
        ):
            assert run.value is not None
            return Policy.load(folder, run.value.module)

    def state(self) -> State:
        return {"optimizer": self.optimizer.state(), "target": module_state(self.target), "replay": self.replay.state()}

    def load_state(self, state: State) -> None:
        self.optimizer.load_state(state["optimizer"])
        load_module_state(self.target, state["target"])
        self.replay.load_state(state["replay"])


class _Explorer:
    """Steps the environment ε-greedily."""

    def __init__(self, dqn: DQN, rng: np.random.Generator) -> None:
        self.dqn, self.rng = dqn, rng
        task = dqn.task
        indifferent = torch.zeros(task.envs.count, dqn.choice.size, device=dqn.run.device)
        self.greedy = task.actor(dqn.action_values, dqn.choice)
        self.random = task.actor(lambda observations: task.restricted(indifferent, observations), dqn.choice, rng)

    def take(self, steps: int) -> Steps:
        """At least this many steps, over all copies."""
        copies = self.dqn.task.envs.count
        clock = np.arange(self.dqn.steps, self.dqn.steps + steps, copies)
        draws = iter((self.rng.random((len(clock), copies)) < self.dqn.epsilon(clock)[:, None]).tolist())

        def act(observations: Any) -> Any:
            explores = next(draws)
            if all(explores):
                return self.random(observations)
            best = self.greedy(observations)
            return np.where(explores, self.random(observations), best) if any(explores) else best

        return self.dqn.task.experience(act, len(clock))
