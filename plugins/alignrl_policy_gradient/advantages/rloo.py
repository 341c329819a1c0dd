"""The leave-one-out advantage."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from alignrl import Advantage, Batch, Component, Need
from alignrl_policy_gradient.advantages.groups import (
    episode_returns,
    group_centred,
    group_others,
)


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
        others = group_others(batch)
        advantages = group_centred(episode_returns(batch), batch.group) * (others + 1) / others
        return advantages[:, None].expand_as(batch.mask)
