"""Learning from pairs: the kind `preference_loss`, and the loop that the reward model and DPO share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from alignrl import Component, Iteration, Metrics, Preview, UserError, mean_interval
from alignrl_text.data.splits import row_hashes
from alignrl_text.supervised.examples import Example
from alignrl_text.supervised.loop import PerExample, Supervised


class Side(NamedTuple):
    """The chosen completions of some pairs, or the rejected ones. Each tensor is `[N]`."""

    reward: Tensor
    """A reward model's score, or in DPO β log π/π_start. It carries the gradient."""
    length: Tensor
    """In tokens."""


class PreferenceLoss(Component):
    """How badly does the model rank a pair? The loop smooths the labels and averages."""

    kind = "preference_loss"
    plural = "preference_losses"
    default = "sigmoid"

    @abstractmethod
    def loss(self, chosen: Side, rejected: Side) -> Tensor:
        """`[N]` losses to minimise."""


class Sigmoid(PreferenceLoss):
    """The Bradley-Terry model's loss: -log σ(r_chosen - r_rejected)."""

    name = "sigmoid"

    def loss(self, chosen: Side, rejected: Side) -> Tensor:
        return -logsigmoid(chosen.reward - rejected.reward)


class Pairwise(Supervised):
    uses = {PreferenceLoss.kind}
    columns: ClassVar[tuple[str, ...]] = ("chosen", "rejected")
    headline_metrics: ClassVar[Sequence[str]] = ("accuracy",)
    metric_labels: ClassVar[Mapping[str, str]] = {"accuracy": "share of pairs ranked as labelled"}

    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The chance that a pair is labelled the wrong way round."""

    def compare(self, rewards: Tensor, examples: Sequence[Example]) -> dict[str, Tensor]:
        """The metrics of `[N, 2]` rewards. A tie is half right."""
        lengths = torch.tensor([[episode.length for episode in pair] for pair in examples], device=rewards.device)
        chosen, rejected = map(Side, rewards.unbind(1), lengths.unbind(1), strict=True)
        loss, margin = self._loss(chosen, rejected), chosen.reward - rejected.reward
        if self.label_smoothing:
            loss = loss.lerp(self._loss(rejected, chosen), self.label_smoothing)
        return {
            "loss": loss,
            "accuracy": (margin.sign() + 1) / 2,
            "margin": margin,
            "chosen_reward": chosen.reward,
            "rejected_reward": rejected.reward,
        }

    def _loss(self, chosen: Side, rejected: Side) -> Tensor:
        component = self.run.component(PreferenceLoss)
        losses = component.loss(chosen, rejected)
        if not isinstance(losses, Tensor) or losses.shape != chosen.reward.shape:
            raise UserError(f"The preference loss '{component.name}' must return one number for each pair.")
        return losses

    def preview(self, first: Iteration, preview: Preview) -> None:
        from alignrl_text.supervised.preview import judge_pairs

        super().preview(first, preview)
        judge_pairs(self.examples, preview)

    def derived(self, examples: Sequence[Example], means: Metrics, per_example: PerExample) -> Metrics:
        prompts = row_hashes([example[0].row for example in examples])[1].tolist()
        return {"accuracy_interval": mean_interval(per_example["accuracy"].tolist(), prompts, share=True)}
