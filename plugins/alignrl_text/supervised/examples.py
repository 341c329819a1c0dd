"""Rows as tokens that fit the model. Whatever is cut or dropped on the way is counted and told."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

from alignrl import UserError
from alignrl_text.chat import HOW_TO_FIT, batches, plain_text, refuse_huge_rows, shortened
from alignrl_text.chat.fitting import LongPrompts
from alignrl_text.data import Prompt, Row
from alignrl_text.episode import Ids


@dataclass(frozen=True, slots=True)
class Piece:
    """One sequence for the model to read."""

    prompt: Ids
    completion: Ids
    untrained: tuple[tuple[int, int], ...] = ()
    """The stretches of the completion that are only context, as start and stop."""

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def trained_tokens(self) -> int:
        return len(self.completion) - sum(stop - start for start, stop in self.untrained)

    def trained_stretches(self) -> list[Ids]:
        edges = [0, *chain.from_iterable(self.untrained), len(self.completion)]
        return [
            self.completion[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop
        ]


Side = list[Piece]
"""A prompt with one completion. It is one piece, unless a chat template rewrites its earlier turns."""
Example = list[Side]
"""A row: its completion, or its chosen and its rejected one."""


def pieces_of(examples: Sequence[Example]) -> list[Piece]:
    return [piece for example in examples for side in example for piece in side]


def longest(examples: Sequence[Example]) -> int:
    return max(map(len, pieces_of(examples)), default=0)


class Encoder(Protocol):
    def encode(self, rows: Sequence[Row], part: str) -> list[Side]:
        """A side is empty if it has no reply to train on."""

    def prompt_tokens(self, row: Row) -> int: ...

    def cut(self, row: Row, part: str, limit: int) -> Side:
        """The side less as much of the completion's end as it must lose. Empty if none of it can stay."""


@dataclass
class Fitter:
    encoder: Encoder
    parts: Sequence[str]
    """The columns that hold a row's sides."""
    limit: int
    reason: str
    """Where the limit comes from."""
    prompt_limit: int | None
    handling: LongPrompts
    say: Callable[[str], None]
    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were truncated, and how many were left out for each reason."""

    def fit(self, rows: Sequence[Row], key: str) -> list[Example]:
        """An example for each row, empty if the row is dropped."""
        limits = f"{self.limit} tokens ({self.reason})"
        if self.prompt_limit is not None:
            limits += f", or have a prompt over {self.prompt_limit} (task.max_prompt_tokens)"
        are_over, texts = f"of the {len(rows)} rows in {key} are over {limits}", ["prompt", *self.parts]
        if self.handling == "error":
            refuse_huge_rows(rows, texts, lambda row: longest(self._encode([row])), self.limit, are_over)
        in_batches = batches(rows, lambda row: sum(len(plain_text(row[text])) for text in texts))
        examples = [example for batch in in_batches for example in self._encode(batch)]
        if unweighted := examples.count([]):
            self.say(f"Left out {unweighted} of the rows in {key}, whose replies all have a weight of 0.")
            self.counts.update(zero_weight=unweighted)
        long = [at for at, one in enumerate(examples) if one and (longest([one]) > self.limit or self._over(rows[at]))]
        found = f"{len(long)} {are_over}"
        if long and self.handling == "error":
            opening = plain_text(rows[long[0]]["prompt"] or rows[long[0]][self.parts[0]])
            raise UserError(
                f"{found}. The longest has {longest(examples)}, and the first starts {opening!r:.60}. {HOW_TO_FIT}"
            )
        losses = Counter[str]()
        for at in long:
            examples[at], lost = self._truncated(rows[at]) if self.handling == "truncate" else ([], [])
            losses.update(lost if examples[at] else ["dropped"])
        if long:
            self.say(
                f"{found}: {losses['start']} lost the start of their prompt, {losses['end']} lost the end of a "
                f"completion, and {losses['dropped']} were dropped."
            )
        same = {at for at, example in enumerate(examples) if len(example) == 2 and example[0] == example[1]}
        if same:
            self.say(
                f"Dropped {len(same)} of the pairs in {key} whose two sides are identical as tokens; "
                f"the length limit made {len(same.intersection(long))} of them so."
            )
        truncated = len(long) - losses["dropped"] - len(same.intersection(long))
        self.counts.update(truncated=truncated, too_long=losses["dropped"], identical=len(same))
        return [[] if at in same else example for at, example in enumerate(examples)]

    def _encode(self, rows: Sequence[Row]) -> list[Example]:
        sides = [self.encoder.encode(rows, part) for part in self.parts]
        return [list(example) if all(example) else [] for example in zip(*sides, strict=True)]

    def _over(self, row: Row) -> bool:
        return self.prompt_limit is not None and self.encoder.prompt_tokens(row) > self.prompt_limit

    def _truncated(self, row: Row) -> tuple[Example, list[str]]:
        """The prompt loses its start. Where that leaves it under a quarter of the room, completions lose their end."""
        prompt = row["prompt"]

        def size(start: Prompt) -> int:
            return self.encoder.prompt_tokens(row | {"prompt": start})

        def whole(start: Prompt) -> Example:
            return self._encode([row | {"prompt": start}])[0]

        def longest_start(fits: Callable[[Prompt], bool]) -> Prompt | None:
            return shortened(prompt, lambda start: not self._over(row | {"prompt": start}) and fits(start))

        start = longest_start(lambda start: longest([whole(start)]) <= self.limit)
        least = min(size(prompt), self.limit // 4, self.prompt_limit or self.limit)
        if start is None or size(start) < least:
            start = longest_start(lambda start: size(start) <= self.limit // 2) or start
        if start is None and prompt:
            return [], []
        start = start or ""
        example = [self.encoder.cut(row | {"prompt": start}, part, self.limit) for part in self.parts]
        lost = ["start"] * (start != prompt) + ["end"] * (example != whole(start))
        return example if all(example) else [], lost
