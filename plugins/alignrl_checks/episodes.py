"""Problems so small that every episode can be listed, which turns each expectation into a sum."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from alignrl import Batch, Need, Setup
from alignrl_checks.hosts import TOY, Table
from alignrl_tabular import MDP, state_values
from alignrl_text import as_batch
from alignrl_toy import ToyTask

END = 4
# State, action, probability, next state, reward. Episodes last one to three steps, and chance plays a part.
OUTCOMES = [
    (0, 0, 0.7, 1, 0.0),
    (0, 0, 0.3, 2, 0.5),
    (0, 1, 0.6, 2, -0.2),
    (0, 1, 0.4, END, 0.6),
    (1, 0, 1.0, 3, 0.9),
    (1, 1, 0.5, END, 1.0),
    (1, 1, 0.5, 3, -0.5),
    (2, 0, 1.0, END, -0.9),
    (2, 1, 0.8, 3, 0.3),
    (2, 1, 0.2, END, 0.0),
    (3, 0, 1.0, END, 0.8),
    (3, 1, 1.0, END, -0.6),
]
POLICY = np.array([[0.6, 0.4], [0.3, 0.7], [0.55, 0.45], [0.35, 0.65], [1.0, 0.0]])
# At γ < 1 the usual estimators leave out a factor γ^t by convention, so only γ = 1 has one true gradient.
SMALL_MDP = MDP.from_outcomes([(*outcome, outcome[3] == END) for outcome in OUTCOMES], gamma=1.0, start=0)

LISTABLE: tuple[Table, Table] = ({"name": "mdp", "env": SMALL_MDP}, TOY | {"max_new_tokens": 2})
"""The tasks whose episodes `every_episode` lists."""


@dataclass
class Episodes:
    batch: Batch
    """Its `values` are the true ones."""
    chances: Tensor
    """`[N]`: each row's weight in an expectation."""


def _paths(state: int) -> Iterator[tuple[float, list[tuple[int, int, float]]]]:
    if state == END:
        yield 1.0, []
    for origin, action, chance, reached, reward in OUTCOMES:
        for later, steps in _paths(reached) if origin == state else ():
            yield POLICY[state, action] * chance * later, [(state, action, reward), *steps]


def mdp_episodes() -> Episodes:
    chances, paths = zip(*_paths(0), strict=True)
    states, actions, rewards = pad_sequence([torch.tensor(path) for path in paths], batch_first=True).unbind(-1)
    mask = torch.arange(states.shape[1]) < torch.tensor([len(path) for path in paths])[:, None]
    batch = Batch(mask=mask, observations=states.long(), actions=actions.long(), scores=rewards, rewards=rewards)
    batch.values = batch.masked(torch.tensor(state_values(SMALL_MDP, POLICY)).float()[batch.observations])
    return Episodes(batch, torch.tensor(chances))


def _toy_episodes(task: ToyTask) -> Episodes:
    batch = as_batch(task.episodes, 1.0, torch.device("cpu"))
    chances, scores = task.current_logprobs().exp().flatten(), task.rewards.flatten()
    batch.rewards = batch.scores
    columns = []
    for step in range(batch.mask.shape[1]):  # a state is the text so far
        text = torch.cat([batch.observations, batch.actions[:, :step]], 1)
        alike = (text[:, None] == text).all(-1) * chances
        columns.append(alike @ scores / alike.sum(1))
    batch.values = batch.masked(torch.stack(columns, 1).float())
    return Episodes(batch, chances / chances.sum())


def every_episode(run: Setup) -> Episodes:
    """For a run on one of the `LISTABLE` tasks."""
    return mdp_episodes() if Need.DYNAMICS in run.task.provided() else _toy_episodes(cast(ToyTask, run.task))


def every_group(episodes: Episodes, size: int) -> Episodes:
    """Each set of `size` episodes as a group. One order of a set stands for them all."""
    groups = list(combinations_with_replacement(range(len(episodes.batch)), size))
    orders = [math.factorial(size) / math.prod(map(math.factorial, Counter(group).values())) for group in groups]
    rows = torch.tensor(groups)
    chances = episodes.chances[rows].prod(1) * torch.tensor(orders) / size
    batch = episodes.batch[rows.flatten()].replace(group=torch.arange(len(groups)).repeat_interleave(size))
    return Episodes(batch, chances.repeat_interleave(size))
