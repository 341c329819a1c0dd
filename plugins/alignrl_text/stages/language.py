"""The stages that tune the text task's own policy: SFT and DPO."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from alignrl import Metrics, Need
from alignrl_text.chat import joined
from alignrl_text.data import Conversation, Row, is_undesirable
from alignrl_text.sequences import Sequences
from alignrl_text.stages.examples import Example, Side, longest, pieces_of
from alignrl_text.stages.loop import Figures, Supervised
from alignrl_text.stages.pairs import Pairwise
from alignrl_text.stages.replies import ReplyEncoder

UNJUDGED_SAMPLES = 8
"""With no reward to average, an evaluation's completions are only there to be read."""
SHOWN_CHARACTERS = 500
SHOWN_REPLIES = 3


class PolicyStage(Supervised):
    def prepare(self) -> Iterable[nn.Parameter]:
        task, run = self.task, self.run
        encoder = ReplyEncoder(task.renderer)
        self.read(encoder, task.context)
        tokens = max(longest(self.examples), longest(self.held_out), self._choose_prompts(encoder))
        for reward in run.rewards:
            reward.setup(run)
            reward.check_prompts([row["prompt"] for row in self.prompts], task.max_new_tokens)
        taught = (piece.completion for piece in pieces_of(self.examples))
        self.models = task.load_models(tokens - tokens // 2, tokens // 2, taught)
        self.models.check_tokens(
            [*piece.prompt, *piece.completion] for piece in pieces_of([*self.examples, *self.held_out])
        )
        self._show(self.examples[0][0])
        return task.parameters()

    def _show(self, side: Side) -> None:
        decode = self.task.renderer.tokenizer.decode
        replies = [decode(list(ids))[:SHOWN_CHARACTERS] for piece in side for ids in piece.trained_stretches()]
        scored = ", and later on ".join(map(repr, replies[:SHOWN_REPLIES]))
        more = f", and on {len(replies) - SHOWN_REPLIES} more" * (len(replies) > SHOWN_REPLIES)
        self.run.say(
            f"In the first row the model reads {decode(list(side[0].prompt))[-SHOWN_CHARACTERS:]!r}\n"
            f"and is scored on {scored}{more}"
        )

    def _choose_prompts(self, encoder: ReplyEncoder) -> int:
        """Find held-out prompts that leave room to be completed. Returns the most tokens that this can take."""
        task, most = self.task, 0
        self.prompts: list[Row] = []
        for row in task.split.held_out:
            if len(self.prompts) == task.eval_samples:
                break
            tokens = encoder.prompt_tokens(row) + task.max_new_tokens
            if tokens <= task.context and (row["prompt"] or not task.uses_chat):
                self.prompts.append(row)
                most = max(most, tokens)
        return most

    def micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        """An example stays whole, so it stands as one sequence with as many tokens as all its pieces take."""
        policy, prompts, rests = self.models.policy, [], []
        for example in examples:
            first, *others = pieces_of([example])
            rest = list(first.completion)
            for piece in others:
                shared = policy.shortcuts.packing and piece.prompt == first.prompt
                rest += piece.completion if shared else [*piece.prompt, *piece.completion]
            prompts.append(first.prompt)
            rests.append(rest)
        return policy.micro_batches(Sequences(prompts, rests), self.models.budget)

    def logprobs(self, examples: Sequence[Example], scorer: Callable[[Sequences], Tensor] | None = None) -> Tensor:
        """`[N, sides]`: the summed log-prob of each side's trained tokens, by default under the policy."""
        pieces = pieces_of(examples)
        sequences = Sequences([piece.prompt for piece in pieces], [piece.completion for piece in pieces])
        per_token = scorer(sequences) if scorer else self.models.policy.score(sequences).logprobs
        trained = torch.ones(per_token.shape, dtype=torch.bool)
        for row, piece in enumerate(pieces):
            for start, stop in piece.untrained:
                trained[row, start:stop] = False
        sums = torch.where(trained.to(per_token.device), per_token, 0).sum(1)
        sides = sums.split([len(side) for example in examples for side in example])
        return torch.stack([side.sum() for side in sides]).view(len(examples), -1)

    def in_fp32(self) -> AbstractContextManager[None]:
        return self.models.in_fp32()

    def evaluate(self) -> Metrics:
        """The held-out loss, and completions of held-out prompts, judged by the run's rewards if it has any."""
        figures, task = super().evaluate() | {"shortcuts_off": self.models.shortcuts_off}, self.task
        if not self.prompts:
            return figures
        if self.run.rewards:
            return task.evaluate_on(self.prompts, task.eval_samples) | figures
        sampled = task.evaluate_on(self.prompts, min(task.eval_samples, UNJUDGED_SAMPLES))
        return figures | {name: sampled[name] for name in ("kl", "length", "finished", "samples")}


class SFT(PolicyStage):
    """Supervised fine-tuning: the mean negative log-prob of the completions' tokens, and of none of the prompts'."""

    name = "sft"
    parts: ClassVar[tuple[str, ...]] = ("completion",)
    lora_learning_rate = 3e-4

    learning_rate: NonNegativeFloat = 5e-5
    """AdamW's learning rate, at its peak. With LoRA the default is 3e-4."""
    turns: Literal["auto", "all", "last"] = "auto"
    """Which of the assistant's turns to train: `auto` is all of a whole conversation's, and none inside a `prompt`."""

    def is_wanted(self, row: Row) -> bool:
        return self.task.data_version == 1 or not is_undesirable(row)

    def shaped(self, row: Row) -> Row:
        if "completion" not in row:
            return row | {"completion": row["chosen"]} if "chosen" in row else self._up_to_last_call(row)
        prompt = row["prompt"]
        if isinstance(prompt, str) or not (
            self.turns == "all" or (self.turns == "auto" and isinstance(row, Conversation))
        ):
            return row
        roles = [turn["role"] for turn in prompt]
        first = next((at for at in range(1, len(roles)) if roles[at - 1 : at + 1] == ["user", "assistant"]), len(roles))
        if first == len(roles):
            return row
        turns = joined(prompt, row["completion"])
        return row | {"prompt": turns[:first], "completion": turns[first:]}

    def _up_to_last_call(self, row: Row) -> Row:
        """A conversation that ends in a tool's result has the call for its last reply."""
        turns = row["prompt"] if isinstance(row, Conversation) else []
        replies = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not replies or turns[-1]["role"] != "tool":
            return row
        return self.shaped(Conversation(row, prompt=turns[: replies[-1]], completion=[turns[replies[-1]]]))

    def units(self, examples: Sequence[Example]) -> int:
        return sum(piece.trained_tokens for piece in pieces_of(examples))

    def figures(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {"loss": -self.logprobs(examples)[:, 0]}

    def derived(self, means: Metrics, figures: Figures) -> Metrics:
        return {"perplexity": math.exp(min(means["loss"], math.log(sys.float_info.max)))}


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
