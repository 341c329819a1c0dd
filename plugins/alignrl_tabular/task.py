"""The `mdp` task, and the `table` value."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from alignrl import Component, Metrics, Need, Probability, Setup, Task, UserError, Value, digest
from alignrl_gym import AnyEnv, Distribution, EnvTask, NameOrLocation
from alignrl_tabular.arrays import Floats, Ints
from alignrl_tabular.exact import chain_of, finish_probability, start_value
from alignrl_tabular.gymnasium_tables import why_no_table
from alignrl_tabular.mdp import MDP
from alignrl_tabular.problems import DEFAULT_GAMMA, open_problem
from alignrl_tabular.sampling import MDPEnv


def policy_figures(policy: Floats | Ints, first_action: int) -> Metrics:
    """Each state's likeliest action, and the probabilities if the policy is random."""
    if policy.ndim == 1:
        return {"policy": policy + first_action}
    return {"policy": policy.argmax(1) + first_action} | ({"probabilities": policy} if policy.max(1).min() < 1 else {})


def exact_figures(mdp: MDP, policy: Floats | Ints) -> Metrics:
    """A policy's summary. At γ = 1, the value of a state from which it collects rewards for ever is not finite."""
    values = chain_of(mdp, policy).values(mdp.gamma)
    figures: Metrics = {"reward": start_value(mdp, values), "finishes": finish_probability(mdp, policy)}
    figures |= {"values": values} | policy_figures(policy, mdp.first_action)
    if mdp.grid is not None:
        drawing = {"terminal": np.flatnonzero(mdp.terminal), "first_action": mdp.first_action}
        figures["grid"] = vars(mdp.grid) | drawing
    return figures


def constant_table(rows: int, columns: int, value: float = 0.0) -> nn.Module:
    table: nn.Module = nn.Embedding.from_pretrained(torch.full((rows, columns), value), freeze=False)
    return table


class MDPTask(EnvTask):
    """A finite MDP, on which every policy is scored exactly. Deep methods train a table of logits or values."""

    name = "mdp"
    algorithm = "value-iteration"
    provides = {*EnvTask.provides, Need.STATE_IDS, Need.DYNAMICS}
    numbered = True

    env: NameOrLocation
    """A built-in problem, a maze in a `.txt` file, a discrete Gymnasium id, `file.py:make`, or from Python an `MDP`."""
    gamma: Probability | None = None  # type: ignore[assignment]  # `setup` settles it
    """γ: the discount. When unset, the problem's own, or 0.99 for a Gymnasium environment."""
    num_envs: PositiveInt = 16
    """How many copies deep methods step side by side."""
    eval_episodes: PositiveInt = 1000
    """How many episodes an evaluation plays, where the environment has no model to score a policy exactly."""
    eval_greedy: bool = False
    """Score the likeliest action in each state, and not the policy's whole distribution."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        algorithm = chosen["algorithm"]
        if Need.ROLLOUTS not in algorithm.needed():
            # A table wants far larger steps than the networks that such algorithms have their defaults for.
            rate = None if "learning_rate" in algorithm.model_fields_set else 0.05
            return {"value": {"name": "table", "learning_rate": rate}}
        loop = {"batch_size": 512, "epochs": 4, "learning_rate": 0.05, "normalize_values": False}
        return {"iterations": 100, "value": {"name": "table", "learning_rate": 0.2}, "algorithm": loop}

    def setup(self, run: Setup) -> None:
        opened = open_problem(self.env, self.env_kwargs, self.gamma, self.max_episode_steps)
        self.mdp = opened if isinstance(opened, MDP) else None
        """The model, if the environment has one."""
        self._allowed = None
        if isinstance(opened, MDP):
            self.gamma, self.max_episode_steps = opened.gamma, self.max_episode_steps or opened.max_steps
            self._allowed = None if opened.allowed.all() else torch.tensor(opened.allowed, device=run.device)
        else:
            opened.close()
            if Need.DYNAMICS in run.needs:
                raise UserError(
                    f"The algorithm '{run.algorithm.name}' needs {Need.DYNAMICS}, and this environment gives none: "
                    f"{why_no_table(opened)}. Try algorithm.name=q-learning."
                )
            self.gamma = DEFAULT_GAMMA if self.gamma is None else self.gamma
        super().setup(run)

    def env_maker(self) -> Callable[[], AnyEnv]:
        return super().env_maker() if self.mdp is None else partial(MDPEnv, self.mdp)

    def policy_network(self, outputs: int) -> nn.Module:
        return constant_table(self.encode.size, outputs)

    def allowed_actions(self, observations: Tensor) -> Tensor | None:
        return None if self._allowed is None else self._allowed[observations]

    @torch.no_grad()
    def probabilities(self, outputs: Callable[[Tensor], Tensor] | None = None) -> Floats:
        """`[states, actions]`: the softmax of some logits, by default the current policy's."""
        states = torch.arange(self.encode.size, device=self.run.device)
        logits = torch.cat([(outputs or self.outputs)(some) for some in states.split(1024)])
        return np.asarray(logits.cpu().double().softmax(-1))

    def assess(self, outputs: Callable[[Tensor], Tensor], distribution: Distribution, *, greedy: bool) -> Metrics:
        if self.decode.first is None:
            return super().assess(outputs, distribution, greedy=greedy)
        chances = self.probabilities(outputs)
        policy = chances.argmax(1) if greedy else chances
        if self.mdp is None:
            return super().assess(outputs, distribution, greedy=greedy) | policy_figures(policy, self.decode.first)
        return exact_figures(self.mdp, policy)

    def evaluation_size(self) -> int:
        """An exact score reads each of the model's outcomes, as a step reads one."""
        return super().evaluation_size() if self.mdp is None else len(self.mdp.outcomes.state)

    def fingerprints(self) -> dict[str, str]:
        if self.mdp is None:
            return {}
        return {"The MDP": digest(column.tobytes() for column in (*self.mdp.outcomes, self.mdp.start))}


def mdp_of(task: Task) -> MDP | None:
    """The model behind `Need.DYNAMICS`, after `setup`. There is one whenever a component has declared that need."""
    return cast(MDPTask, task).mdp if Need.DYNAMICS in task.provided() else None


class Table(Value):
    """A number for each state, or for each state and action."""

    name = "table"
    reads = Need.STATE_IDS

    initial: float = 0.0
    """What every entry starts at."""

    def network(self, run: Setup, outputs: int) -> nn.Module:
        return constant_table(run.task.feature_size(self.reads), outputs, self.initial)
