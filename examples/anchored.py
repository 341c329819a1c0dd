"""An objective that reads each token's entropy and the reference's log-probs.

alignrl check anchored --plugin examples/anchored.py
alignrl train toy objective.name=anchored --plugin examples/anchored.py
"""

import torch
from pydantic import NonNegativeFloat

import alignrl
from alignrl import Need


class Anchored(alignrl.Objective):
    """The policy gradient, with a penalty for leaving the reference that is strongest where the policy is surest."""

    name = "anchored"
    needs = {Need.ENTROPY, Need.REFERENCE}
    stepwise = True

    strength: NonNegativeFloat = 0.1
    """The weight of the penalty at a token whose entropy is zero."""

    def loss(self, batch: alignrl.Batch, policy: alignrl.Current) -> tuple[torch.Tensor, alignrl.Diagnostics]:
        certainty = (-policy.entropy.detach()).exp()
        anchor = certainty * (policy.logprobs - batch.ref_logprobs).square() / 2
        return -policy.ratio * batch.advantages + self.strength * anchor, {"certainty": certainty, "anchor": anchor}
