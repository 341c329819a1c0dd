"""Prompts with their completions, as token ids."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from alignrl import Batch

Ids = Sequence[int]
PADDING = -1
"""No token has this id, so padding is never mistaken for text, whatever the tokenizer pads with."""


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


@dataclass(frozen=True)
class Sequences:
    """Neither a prompt nor a completion may be empty."""

    prompts: Sequence[Ids]
    completions: Sequence[Ids]
    width: int | None = None
    """The T of the `[N, T]` results. When unset, the longest completion."""

    @classmethod
    def of(cls, batch: Batch) -> "Sequences":
        prompts = [[token for token in row if token != PADDING] for row in batch.observations.tolist()]
        rows = zip(batch.actions.tolist(), batch.lengths.tolist(), strict=True)
        return cls(prompts, [row[:length] for row, length in rows], batch.mask.shape[1])

    def as_batch(self, device: torch.device, **fields: Tensor) -> Batch:
        """A batch whose observations are the prompts and whose actions are the completions' tokens."""
        actions = padded(self.completions, PADDING)
        fields |= {"observations": padded(self.prompts, PADDING), "actions": actions.clamp(min=0)}
        fields["mask"] = actions != PADDING
        return Batch(gamma=1.0, **{name: field.to(device) for name, field in fields.items()})

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, rows: Iterable[int]) -> "Sequences":
        rows = list(rows)
        return Sequences([self.prompts[row] for row in rows], [self.completions[row] for row in rows], self.width)

    def by_prompt(self) -> dict[tuple[int, ...], list[int]]:
        """The rows that share each distinct prompt."""
        rows: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(self.prompts):
            rows.setdefault(tuple(prompt), []).append(row)
        return rows

    def targets(self, device: torch.device) -> Tensor:
        """Every completion's tokens, end to end."""
        return torch.tensor([token for completion in self.completions for token in completion], device=device)

    def spread(self, per_token: Tensor) -> Tensor:
        """Values in the order of `targets` as `[N, T, ...]`, with zeros at padding."""
        lengths = torch.tensor([len(completion) for completion in self.completions], device=per_token.device)
        mask = torch.arange(self.width or int(lengths.max()), device=per_token.device) < lengths[:, None]
        return per_token.new_zeros(*mask.shape, *per_token.shape[1:]).index_put((mask,), per_token)
