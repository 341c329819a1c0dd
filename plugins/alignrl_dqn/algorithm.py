"""Deep Q-learning."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from alignrl import (
    Algorithm,
    Batch,
    Component,
    Iteration,
    Metrics,
    Need,
    Optimizer,
    Setup,
    State,
    Task,
    UserError,
    Value,
    load_module_state,
    module_state,
)
from alignrl_dqn.options import DQNOptions
from alignrl_dqn.q_network import QNetwork
from alignrl_dqn.replay import Replay
from alignrl_gym import Categorical, Policy, Steps, environment_of, weights_like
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
    headline_options = {"learning_rate", "batch_size"}
    adjustable = {"learning_rate", "schedule", "decay_iterations", "warmup"}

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
        if chosen["value"].options()["clip"] is not None:
            raise UserError("value.clip is for on-policy algorithms. DQN limits large errors with algorithm.huber.")
        if self.huber is not None and type(cast(Value, chosen["value"])).loss is not Value.loss:
            raise UserError(
                f"algorithm.huber would replace the loss of the value '{chosen['value'].name}'. "
                "Set algorithm.huber=none to use that loss."
            )

    def setup(self, run: Setup) -> None:
        super().setup(run)
        assert run.value is not None
        self.task, self.value = environment_of(run.task), run.value
        if self.task.decode.count is None:
            raise UserError(f"DQN needs Discrete actions, and these are {self.task.decode.space}. Try ppo or trpo.")
        self.choice = Categorical(self.task.decode.count)
        self.value.build(run, self.choice.size)
        self.q_network = QNetwork(self.value)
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

    def action_values(self, observations: Tensor, target: nn.Module | None = None) -> Tensor:
        """`[N, actions]`, with the actions that a state does not offer ruled out. `target` lends its weights."""
        features = self.task.features_of(observations, self.value.reads)
        values = self.q_network.forward(features) if target is None else self.q_network.with_weights(target, features)
        return self.task.restricted(values, observations)

    def iterate(self, iteration: int) -> Iteration:
        learning_rate = self.optimizer.schedule(iteration, self.run.settings.iterations)
        rng, end = self.run.rng("dqn", iteration), iteration * self.steps_per_iteration
        explorer = _Explorer(self, rng)
        updates: list[tuple[float, ...]] = []
        while (before := self.steps) < end:
            # The Q-network changes only in a round, so a copy made late is the copy that was due.
            next_round = (before // self.train_every + 1) * self.train_every
            self.replay.add(explorer.take(min(next_round, end) - before))
            if self.steps // self.sync_every > before // self.sync_every:
                load_module_state(self.target, module_state(self.value.module))
            if self.steps >= self.learning_starts:
                rounds = self.steps // self.train_every - before // self.train_every
                updates += self._train(rounds * self.gradient_steps, rng)

        metrics = self.task.episode_metrics() | {"kl": None, "steps": self.steps, "epsilon": self.epsilon(self.steps)}
        if updates:
            metrics |= zip(["value_loss", "grad_norm", "mean_q"], np.mean(updates, 0), strict=True)
        return Iteration(metrics | {"updates": len(updates), "learning_rate": learning_rate})

    def _train(self, updates: int, rng: np.random.Generator) -> list[tuple[float, ...]]:
        """Make some updates, and return the metrics of those that were applied."""
        applied = []
        together = max(1, NUMBERS_AT_ONCE // (self.batch_size * self.task.encode.size))
        for done in range(0, updates, together):
            slots = rng.integers(len(self.replay), size=(min(together, updates - done), self.batch_size))
            sampled = self.replay.take(slots, self.run.device) | {"next_q": self._target_values(slots)}
            if not self.double:
                sampled["targets"] = self.targets(sampled)
            for fields in zip(*(field.unbind() for field in sampled.values()), strict=True):
                if (result := self._update(dict(zip(sampled, fields, strict=True)))) is not None:
                    applied.append(result)
        return applied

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
        predicted = self.q_network.forward(features).gather(1, sampled["actions"].unsqueeze(1))
        loss = self._loss(predicted, targets.unsqueeze(1), sampled)
        loss.backward()
        if (norm := self.optimizer.step(loss.item())) is None:
            return None
        return loss.item(), norm, predicted.detach().mean().item()

    def _loss(self, predicted: Tensor, targets: Tensor, sampled: Mapping[str, Tensor]) -> Tensor:
        """The mean over `[N, 1]` predictions. The value's loss sees each transition as a row of one step."""
        if self.huber is not None:
            return nn.functional.huber_loss(predicted, targets, delta=self.huber)
        rewards = sampled["rewards"].unsqueeze(1)
        batch = Batch(
            mask=torch.ones_like(rewards, dtype=torch.bool),
            gamma=self.task.gamma,
            observations=sampled["observations"].unsqueeze(1),
            actions=sampled["actions"].unsqueeze(1),
            scores=rewards,
            rewards=rewards,
            terminated=sampled["terminated"],
            final_observations=sampled["next_observations"],
            values=predicted.detach(),
            targets=targets,
        )
        return self.value.loss(predicted, batch).mean()

    def evaluate(self) -> Metrics:
        return self.task.assess(self.action_values, self.choice, greedy=True)

    def validation_cost(self) -> float:
        return self.task.evaluation_size() / self.steps_per_iteration

    def policy_state(self) -> State:
        return {"task": self.task.state(), "value": self.value.state()}

    def _policy(self) -> Policy:
        task, is_plain = self.task, type(self.value).predict is Value.predict
        predict = None if is_plain else self.q_network.forward
        return Policy(task.encode, task.decode, self.value.module, self.choice, task.normalizer, predict)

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
        return Policy.load_or_rebuild(folder, lambda run: cast(DQN, run.algorithm)._policy(), task=task, algorithm=cls)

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
