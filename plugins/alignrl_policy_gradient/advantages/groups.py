"""Comparing episodes that share a start state."""

import torch
from torch import Tensor

from alignrl import Batch


def episode_returns(batch: Batch) -> Tensor:
    """`[N]`: R = Σ_t γ^t r_t."""
    steps = torch.arange(batch.mask.shape[1], device=batch.mask.device, dtype=batch.rewards.dtype)
    return (batch.masked(batch.rewards) * batch.gamma**steps).sum(1)


def over_group(values: Tensor, group: Tensor, reduce: str) -> Tensor:
    ids, index = group.unique(return_inverse=True)
    return values.new_zeros(len(ids)).scatter_reduce(0, index, values, reduce, include_self=False)[index]


def group_sums(values: Tensor, group: Tensor) -> Tensor:
    """`[N]`: for each row, the sum over its group."""
    return over_group(values, group, "sum")


def group_centred(values: Tensor, group: Tensor) -> Tensor:
    """`[N]`: each value minus its group's mean. Equal values give exactly zero."""
    shifted = values - over_group(values, group, "amin")  # a mean of equal numbers can round away from them
    return shifted - over_group(shifted, group, "mean")


def group_others(batch: Batch) -> Tensor:
    """`[N]`: how many other rows share the group. A row left alone counts one: its centred return is zero."""
    return (group_sums(torch.ones_like(batch.group), batch.group) - 1).clamp(min=1)
