"""Episodes as the sequences of token ids that a model is run on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from alignrl import Batch
from alignrl_text.episode import Ids, Turn

PADDING = -1
"""No token has this id, so padding is never mistaken for text, whatever the tokenizer pads with."""
NEXT_TURN, NEW_CONTEXT = -2, -3
"""In a batch's observations, one of these stands before each turn but the first."""


def padded(
    rows: Sequence[Sequence[float]], fill: int, *, left: bool = False, dtype: type[np.generic] = np.int64
) -> Tensor:
    """Rows of unequal length as one `[N, longest]` tensor."""
    width = max(map(len, rows), default=1)
    table = np.full((len(rows), width), fill, dtype=dtype)
    for index, row in enumerate(rows):
        start = width - len(row) if left else 0
        table[index, start : start + len(row)] = row
    return torch.from_numpy(table)


def places_of(table: Tensor, count: int) -> Tensor:
    """Where each of 0 to `count` - 1 lies in a flat table that holds it once, among padding of -1."""
    return table.argsort()[-count:]


def within_budget(
    sizes: Sequence[float], budget: float, chunk_cost: float = math.inf, *, pads: bool = True
) -> list[list[int]]:
    """Indices in chunks of like size. Each chunk's count times its largest size fits the budget, or it has one item.

    A chunk also ends where a new one would cut the width by a quarter, and save more padding than `chunk_cost`.
    Without `pads`, a chunk's sizes are all equal.
    """
    chunks: list[list[int]] = []
    for done, index in enumerate(sorted(range(len(sizes)), key=lambda index: -sizes[index])):
        width = sizes[chunks[-1][0]] if chunks else 0
        saving = (width - sizes[index]) * (len(sizes) - done)
        if (
            not chunks
            or (len(chunks[-1]) + 1) * width > budget
            or (saving and not pads)
            or (saving > chunk_cost and 4 * sizes[index] < 3 * width)
        ):
            chunks.append([])
        chunks[-1].append(index)
    return chunks


def observation_row(turns: Sequence[Turn]) -> list[int]:
    """An episode's row of `batch.observations`: all that the model read, with marks between the turns."""
    row = list(turns[0].observation_ids)
    for turn in turns[1:]:
        row += [NEW_CONTEXT if turn.new_context else NEXT_TURN, *turn.observation_ids]
    return row


def _turns(observations: list[int], actions: list[int], numbers: list[int]) -> list[Turn]:
    """The reverse of `observation_row`. `numbers` gives each action's turn."""
    read: list[tuple[list[int], bool]] = [([], False)]
    for token in observations:
        if token >= 0:
            read[-1][0].append(token)
        elif token != PADDING:
            read.append(([], token == NEW_CONTEXT))
    written = ([token for _, token in turn] for _, turn in groupby(zip(numbers, actions, strict=False), itemgetter(0)))
    return [Turn(ids, own, new_context=is_new) for (ids, is_new), own in zip(read, written, strict=True)]


@dataclass(frozen=True)
class Sequences:
    """What a model is run on to score some episodes. Neither a prompt nor a completion may be empty.

    An episode is one sequence for as long as its turns only add to the context. Results are `[N, T]`, with a row for
    each episode and a column for each token that the model itself wrote.
    """

    prompts: Sequence[Ids]
    completions: Sequence[Ids]
    width: int | None = None
    """The T of the results. When unset, the longest row."""
    rows: Sequence[int] | None = None
    """Each sequence's row, in order. When unset, each has its own."""
    written: Sequence[Sequence[bool]] | None = None
    """Which of each completion's tokens the model wrote, and did not only read. When unset, all."""

    @classmethod
    def of_turns(cls, episodes: Iterable[Sequence[Turn]], width: int | None = None) -> Sequences:
        prompts: list[Ids] = []
        completions: list[list[int]] = []
        written: list[list[bool]] = []
        rows = []
        for row, turns in enumerate(episodes):
            for number, turn in enumerate(turns):
                if number == 0 or turn.new_context:
                    prompts.append(turn.observation_ids)
                    completions.append([])
                    written.append([])
                    rows.append(row)
                else:
                    completions[-1] += turn.observation_ids
                    written[-1] += [False] * len(turn.observation_ids)
                completions[-1] += turn.action_ids
                written[-1] += [True] * len(turn.action_ids)
        return cls(prompts, completions, width, rows, None if all(map(all, written)) else written)

    @classmethod
    def of(cls, batch: Batch) -> Sequences:
        actions = (row[:length] for row, length in zip(batch.actions.tolist(), batch.lengths.tolist(), strict=True))
        return cls.of_turns(
            map(_turns, batch.observations.tolist(), actions, batch.turn.tolist(), strict=True), batch.mask.shape[1]
        )

    def __len__(self) -> int:
        return self.rows[-1] + 1 if self.rows else len(self.prompts)

    def _by_row(self) -> list[list[int]]:
        rows = self.rows or range(len(self.prompts))
        return [list(members) for _, members in groupby(range(len(rows)), rows.__getitem__)]

    def select(self, rows: Iterable[int]) -> Sequences:
        by_row = self._by_row()
        chosen = [(new, at) for new, row in enumerate(rows) for at in by_row[row]]
        return Sequences(
            [self.prompts[at] for _, at in chosen],
            [self.completions[at] for _, at in chosen],
            self.width,
            [new for new, _ in chosen],
            self.written and [self.written[at] for _, at in chosen],
        )

    def paired(self, size: int) -> Sequences:
        """With each `size` rows in turn as one row, so that they stay in one micro-batch."""
        return replace(self, rows=[row // size for row in self.rows or range(len(self.prompts))])

    def stand_ins(self, *, share_prompts: bool) -> Sequences:
        """One sequence for each row, with as many tokens as all of the row's take."""
        if len(self) == len(self.prompts):
            return self
        prompts, rests = [], []
        for first, *others in self._by_row():
            rest = list(self.completions[first])
            for at in others:
                is_shared = share_prompts and self.prompts[at] == self.prompts[first]
                rest += self.completions[at] if is_shared else [*self.prompts[at], *self.completions[at]]
            prompts.append(self.prompts[first])
            rests.append(rest)
        return Sequences(prompts, rests)

    def by_prompt(self) -> dict[tuple[int, ...], list[int]]:
        """The sequences that share each distinct prompt."""
        members: dict[tuple[int, ...], list[int]] = {}
        for at, prompt in enumerate(self.prompts):
            members.setdefault(tuple(prompt), []).append(at)
        return members

    def only_written(self, per_token: Tensor) -> Tensor:
        """Of values for all the completions' tokens, end to end, those for the tokens that the model wrote."""
        if self.written is None:
            return per_token
        return per_token[torch.tensor([flag for flags in self.written for flag in flags], device=per_token.device)]

    def targets(self, device: torch.device) -> Tensor:
        """The tokens that the model wrote, end to end."""
        return self.only_written(torch.tensor([token for ids in self.completions for token in ids], device=device))

    def spread(self, per_token: Tensor) -> Tensor:
        """Values in the order of `targets` as `[N, T, ...]`, with zeros at padding."""
        counts = [*map(len, self.completions)] if self.written is None else [*map(sum, self.written)]
        lengths = [sum(counts[at] for at in members) for members in self._by_row()]
        steps = torch.arange(self.width or max(lengths), device=per_token.device)
        mask = steps < torch.tensor(lengths, device=per_token.device)[:, None]
        return per_token.new_zeros(*mask.shape, *per_token.shape[1:]).index_put((mask,), per_token)
