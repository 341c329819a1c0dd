"""Advantages that compare episodes from one start state, and need no critic."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from alignrl import Advantage, Batch, Component, Need


def episode_returns(batch: Batch) -> Tensor:
    """`[N]`: R = Σ_t γ^t r_t."""
    steps = torch.arange(batch.mask.shape[1], device=batch.mask.device, dtype=batch.rewards.dtype)
    return (batch.masked(batch.rewards) * batch.gamma**steps).sum(1)


def _over_group(values: Tensor, group: Tensor, reduce: str) -> Tensor:
    ids, index = group.unique(return_inverse=True)
    return values.new_zeros(len(ids)).scatter_reduce(0, index, values, reduce, include_self=False)[index]


def group_sums(values: Tensor, group: Tensor) -> Tensor:
    """`[N]`: for each row, the sum over its group."""
    return _over_group(values, group, "sum")


def group_centred(values: Tensor, group: Tensor) -> Tensor:
    """`[N]`: each value less its group's mean. Equal values give exactly zero."""
    shifted = values - _over_group(values, group, "amin")  # a mean of equal numbers can round away from them
    return shifted - _over_group(shifted, group, "mean")


def _others(batch: Batch) -> Tensor:
    """`[N]`: how many other rows share the group. A row left alone counts one: its centred return is zero."""
    return (group_sums(torch.ones_like(batch.group), batch.group) - 1).clamp(min=1)


class LeaveOneOut(Advantage):
    """RLOO: A_i = R_i - the mean return of the other episodes in the group, at every step of episode i.

    Ahmadian et al., 2024, "Back to Basics: Revisiting REINFORCE Style Optimization for Learning from Human
    Feedback in LLMs", section 2.3.
    """

    name = "rloo"
    unbiased = True
    needs = {Need.GROUPS, Need.EPISODES}

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        return {"algorithm": {"group_size": 4, "whiten": False, "aggregation": "fixed-length"}}

    def estimate(self, batch: Batch) -> Tensor:
        others = _others(batch)
        advantages = group_centred(episode_returns(batch), batch.group) * (others + 1) / others
        return advantages[:, None].expand_as(batch.mask)


class GroupRelative(Advantage):
    """GRPO: A_i = (R_i - the group's mean) / the group's standard deviation, at every step of episode i.

    Shao et al., 2024, "DeepSeekMath", section 4.1.2. Dr. GRPO is from Liu et al., 2025, "Understanding
    R1-Zero-Like Training", section 3.2.
    """

    name = "grpo"
    needs = {Need.GROUPS, Need.EPISODES}

    dr_grpo: bool = False
    """Dr. GRPO: divide by neither the standard deviation nor each completion's length."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        aggregation = "fixed-length" if self.dr_grpo else "sequence-mean"
        return {"algorithm": {"group_size": 8, "whiten": False, "aggregation": aggregation}}

    def estimate(self, batch: Batch) -> Tensor:
        advantages = group_centred(episode_returns(batch), batch.group)
        if not self.dr_grpo:
            # No term is added to the deviation, since any such term is large beside some reward.
            largest = _over_group(advantages.abs(), batch.group, "amax")
            advantages = advantages / torch.where(largest > 0, largest, 1)  # so that no square leaves fp32's range
            variance = group_sums(advantages.square(), batch.group) / _others(batch)
            advantages = advantages / torch.where(largest > 0, variance.sqrt(), 1)
        return advantages[:, None].expand_as(batch.mask)
