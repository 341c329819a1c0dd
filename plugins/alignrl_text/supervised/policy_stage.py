"""What SFT and DPO share: they tune a language model, and complete held-out prompts with it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from alignrl import Metrics
from alignrl_text.data import Row
from alignrl_text.model.sequences import Sequences
from alignrl_text.supervised.examples import Example, Side, longest, pieces_of
from alignrl_text.supervised.loop import Supervised
from alignrl_text.supervised.replies import ReplyEncoder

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
