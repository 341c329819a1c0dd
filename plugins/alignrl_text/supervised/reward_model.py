"""Learning a reward from preferences."""

import bisect
import math
from array import array
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

import alignrl
from alignrl import State, Task
from alignrl_text.data import Row, as_messages
from alignrl_text.data.splits import save_trained
from alignrl_text.model.sequences import within_budget
from alignrl_text.supervised.examples import Example, Piece, Side, longest, pieces_of
from alignrl_text.supervised.pairs import Pairwise

if TYPE_CHECKING:
    from alignrl_text.model.classifier import Classifier, TextFormat

CPU_PASS_COST = 128
"""One more pass takes a CPU as long as this many tokens of padding."""


class RewardModel(Pairwise):
    """A reward model, from an encoder or a causal model: one score for each text, fitted to pairs by Bradley-Terry."""

    name = "reward-model"
    lora_learning_rate = 3e-4

    learning_rate: NonNegativeFloat = 2e-5
    """AdamW's learning rate, at its peak. With LoRA the default is 3e-4."""
    centring: NonNegativeFloat = 0.0
    """The weight of a penalty on (r_chosen + r_rejected)², which keeps the scores near zero."""

    def prepare(self) -> Iterable[nn.Parameter]:
        from alignrl_text.supervised.scoring_model import ScoringModel

        if self.run.rewards:
            self.run.say("The reward table is left out: a reward model learns from the pairs alone.")
        self.scorer = ScoringModel(self.task, self.run, self._text_format())
        if self.scorer.text_format != "template":
            for row in chain(*self.rows.values()):
                self.task.renderer.template.without_template(row)
        self.read(_TextEncoder(self.scorer.classifier), self.scorer.classifier.context)
        first = self.task.renderer.tokenizer.decode(list(self.examples[0][0][0].completion))
        self.run.say(f"The model sees the first chosen text as:\n{first!r:.1000}")
        return self.scorer.classifier.parameters()

    def _text_format(self) -> "TextFormat":
        task, rows = self.task, self.rows["task.data"]
        conversational = any(not isinstance(row["chosen"], str) for row in rows)
        if not conversational and not any(row["prompt"] for row in rows):
            return "plain"
        return "template" if task.uses_chat else "lines" if conversational else "joined"

    def micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        budget = self.scorer.budget if self.scorer.classifier.pads else 0
        pass_cost = CPU_PASS_COST if self.run.device.type == "cpu" else math.inf
        return within_budget([2 * longest([example]) for example in examples], budget, pass_cost)

    def figures(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        classifier, texts = self.scorer.classifier, [piece.completion for piece in pieces_of(examples)]
        logits = classifier(texts) if classifier.pads else torch.cat([classifier([text]) for text in texts])
        rewards = logits.view(-1, 2)
        figures = self.compare(rewards)
        return figures | {"loss": figures["loss"] + self.centring * rewards.sum(1).square()}

    def in_fp32(self) -> AbstractContextManager[None]:
        return self.scorer.in_fp32()

    def export(self, folder: Path) -> None:
        self.scorer.export(folder)
        if self.run.processes.is_main:
            save_trained(self.task.split.trained, folder)

    def export_size(self) -> int:
        return 4 * sum(weight.numel() for weight in self.scorer.classifier.parameters())

    def adopt(self, folder: Path) -> None:
        self.scorer.adopt(folder)

    @classmethod
    def load_policy(cls, folder: Path, task: type[Task]) -> "Classifier":
        from alignrl_text.model.classifier import Classifier

        trust = alignrl.Run(folder.parent).config["task"]["trust_remote_code"]
        return Classifier.load(str(folder), None, "task.model", None, trust_remote_code=trust).frozen()

    def state(self) -> State:
        return super().state() | {"model": alignrl.module_state(self.scorer.classifier)}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        alignrl.load_module_state(self.scorer.classifier, state["model"])

    def fingerprints(self) -> dict[str, str]:
        return {"The starting model, task.model,": self.scorer.start_digest}


class _TextEncoder:
    """The classifier's own encoding, which is what it gets again as a reward."""

    def __init__(self, classifier: "Classifier") -> None:
        self.classifier = classifier

    def encode(self, rows: Sequence[Row], part: str) -> list[Side]:
        encoded = self.classifier.encode([row["prompt"] for row in rows], [row[part] for row in rows], rows)
        return [[Piece((), array("i", ids))] for ids in encoded]

    def prompt_tokens(self, row: Row) -> int:
        return len(self.encode([row | {"completion": ""}], "completion")[0][0])

    def cut(self, row: Row, part: str, limit: int) -> Side:
        """Words are cut, not tokens, since the score is read at the markers that close the text."""
        turns = as_messages(row[part], "assistant")

        def opening(characters: int) -> Side:
            kept: list[dict[str, Any]] = []
            for turn in turns:
                if characters > 0 or not kept:
                    kept.append(turn | {"content": turn["content"][:characters]})
                characters -= len(turn["content"])
            return self.encode([row | {part: kept[0]["content"] if isinstance(row[part], str) else kept}], part)[0]

        if len((whole := self.encode([row], part)[0])[0]) <= limit:
            return whole
        total = sum(len(turn["content"]) for turn in turns)
        fitting = bisect.bisect_left(range(total), True, key=lambda characters: len(opening(characters)[0]) > limit)
        return opening(fitting - 1) if fitting > 1 else []
