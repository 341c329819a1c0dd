"""Direct preference optimisation."""

from collections.abc import Sequence

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from alignrl import Need
from alignrl_text.supervised.examples import Example
from alignrl_text.supervised.pairs import Pairwise
from alignrl_text.supervised.policy_stage import PolicyStage


class DPO(PolicyStage, Pairwise):
    """Direct preference optimisation: Bradley-Terry on the reward β log π/π_start (Rafailov et al., 2023)."""

    name = "dpo"
    needs = {Need.TEXT, Need.REFERENCE}
    lora_learning_rate = 5e-5

    learning_rate: NonNegativeFloat = 5e-6
    """AdamW's learning rate, at its peak. With LoRA the default is 5e-5."""
    beta: PositiveFloat = 0.1
    """β: the price of a nat of KL to the starting policy."""

    def figures(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        # First, so that the reference's activations are gone before the policy's are kept.
        reference = self.logprobs(examples, self.models.reference_logprobs)
        return self.compare(self.beta * (self.logprobs(examples) - reference))
