"""Cutting a batch into minibatches, and those into the parts that are scored at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from alignrl import Batch, Setup


@dataclass
class MicroBatch:
    """A micro-batch, and where its rows sit in the batch."""

    rows: Tensor
    batch: Batch
    counts: bool = True
    """False for the filler that keeps sharded processes in step. It is run, and has no effect."""


def minibatch_rows(groups: Tensor, count: int, rng: np.random.Generator, run: Setup) -> list[Tensor]:
    """Deal whole groups into minibatches, the same way however the groups are spread over processes."""
    if count == 1:
        return [torch.arange(len(groups), device=groups.device)]
    local = groups.cpu().numpy()
    everyone = np.sort(np.concatenate(run.processes.gather(local)))
    ids = everyone[np.diff(everyone, prepend=everyone[:1] - 1) > 0]  # np.unique hashes, which is slower
    hands = (rng.permutation(len(ids)) % count)[np.searchsorted(ids, local)]
    return [torch.from_numpy(np.flatnonzero(hands == hand)).to(groups.device) for hand in range(min(count, len(ids)))]


def micro_batches_of(batch: Batch, run: Setup, rows: Tensor | None = None) -> list[MicroBatch]:
    """The micro-batches of some rows, or of all."""
    rows = torch.arange(len(batch), device=run.device) if rows is None else rows
    micro_batches = []
    if len(rows):
        minibatch = batch if len(rows) == len(batch) else batch[rows]
        pieces = run.task.micro_batches(minibatch)
        micro_batches = (
            [MicroBatch(rows, minibatch)]
            if pieces is None
            else [MicroBatch(rows[piece], minibatch[piece]) for piece in pieces]
        )
    if not run.sharded:
        return micro_batches
    # This process may have no row of its own to fill with.
    row = next(first for first in run.processes.gather(batch[:1].to("cpu")) if len(first))
    filler = MicroBatch(rows[:0], row.to(run.device), counts=False)
    return [micro_batch or filler for micro_batch in run.with_fillers(micro_batches)]


def minibatches_of(batch: Batch, count: int, run: Setup, iteration: int, epoch: int) -> Iterator[list[MicroBatch]]:
    """An epoch's minibatches, each as its micro-batches."""
    if count == 1:  # making a random generator would be a twentieth of a small network's update
        yield micro_batches_of(batch, run)
        return
    for rows in minibatch_rows(batch.group, count, run.rng("minibatches", iteration, epoch), run):
        yield micro_batches_of(batch, run, rows)


def deal_micro_batches(
    parts: list[MicroBatch], count: int, rng: np.random.Generator, run: Setup
) -> Iterator[list[tuple[int, MicroBatch]]]:
    """Deal the groups of some parts into minibatches. A piece has its part's index, and its rows in that part."""
    sizes = [len(part.batch) if part.counts else 0 for part in parts]
    groups = [part.batch.group[:size] for part, size in zip(parts, sizes, strict=True)]
    starts = np.cumsum([0, *sizes]).tolist()
    for rows in minibatch_rows(torch.cat(groups) if groups else torch.zeros(0, dtype=torch.long), count, rng, run):
        pieces = []
        for index, part in enumerate(parts):
            mine = (
                rows if len(parts) == 1 else rows[(rows >= starts[index]) & (rows < starts[index + 1])] - starts[index]
            )
            if len(mine):
                pieces.append((index, MicroBatch(mine, part.batch if len(mine) == sizes[index] else part.batch[mine])))
            elif run.sharded:
                pieces.append((index, MicroBatch(mine.new_zeros(1), part.batch[:1], counts=False)))
        yield pieces
