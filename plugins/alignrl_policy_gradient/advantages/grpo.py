"""The group-relative advantage."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from alignrl import Advantage, Batch, Component, Need
from alignrl_policy_gradient.advantages.groups import (
    episode_returns,
    group_centred,
    group_others,
    group_sums,
    over_group,
)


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
            largest = over_group(advantages.abs(), batch.group, "amax")
            advantages = advantages / torch.where(largest > 0, largest, 1)  # so that no square leaves fp32's range
            variance = group_sums(advantages.square(), batch.group) / group_others(batch)
            advantages = advantages / torch.where(largest > 0, variance.sqrt(), 1)
        return advantages[:, None].expand_as(batch.mask)
