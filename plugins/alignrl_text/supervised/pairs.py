"""The Bradley-Terry model of preference, which the reward model and DPO both fit."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from alignrl import Metrics, mean_interval
from alignrl_text.supervised.loop import Figures, Supervised


class Pairwise(Supervised):
    parts: ClassVar[tuple[str, ...]] = ("chosen", "rejected")

    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The chance that a pair is labelled the wrong way round."""

    def compare(self, rewards: Tensor) -> dict[str, Tensor]:
        """The figures of `[N, 2]` rewards, with the loss −log σ(r_chosen − r_rejected). A tie is half right."""
        chosen, rejected = rewards.unbind(1)
        margin, flipped = chosen - rejected, self.label_smoothing
        return {
            "loss": -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin),
            "accuracy": (margin.sign() + 1) / 2,
            "margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }

    def derived(self, means: Metrics, figures: Figures) -> Metrics:
        return {"accuracy_interval": mean_interval(figures["accuracy"].tolist(), self.held_out_prompts, share=True)}
