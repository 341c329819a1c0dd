"""Supervised rows as episodes that fit the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from alignrl_text.chat import batches, plain_text, refuse_huge_rows, shortened
from alignrl_text.chat.fitting import Limit, LongRows, Loss
from alignrl_text.data import Prompt, Row
from alignrl_text.episode import Episode, Turn

Turns = tuple[Turn, ...]
Example = list[Episode]
"""A row: its completion, or its chosen and its rejected one."""


def episodes_of(examples: Sequence[Example]) -> list[Episode]:
    return [episode for example in examples for episode in example]


def longest(examples: Sequence[Example]) -> int:
    return max((episode.context_length for episode in episodes_of(examples)), default=0)


class Encoder(Protocol):
    def encode(self, rows: Sequence[Row], column: str) -> list[Turns]:
        """Each row's prompt with the completion in this column. No turns if it has no reply to train on."""

    def prompt_tokens(self, row: Row) -> int: ...

    def cut(self, row: Row, column: str, limit: int) -> Turns:
        """The turns without as much of the completion's end as they must lose. None are left if none of it can stay."""


@dataclass
class Fitter:
    encoder: Encoder
    columns: Sequence[str]
    """Those that hold a row's completions."""
    limit: Limit
    prompt_limit: int | None
    long_rows: LongRows
    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were truncated, and how many were left out for each reason."""

    def fit(self, rows: Sequence[Row], key: str) -> list[Example]:
        """An example for each row, empty if the row is dropped."""
        say, most, texts = self.long_rows.say, self.limit.tokens, ["prompt", *self.columns]
        are_over = f"of the {len(rows)} rows in {key} are over {self.limit}"
        if self.prompt_limit is not None:
            are_over += f", or have a prompt over {self.prompt_limit} (task.max_prompt_tokens)"
        if self.long_rows.handling == "error":
            refuse_huge_rows(rows, texts, lambda row: longest(self._encode([row])), most, are_over)
        in_batches = batches(rows, lambda row: sum(len(plain_text(row[text])) for text in texts))
        examples = [example for batch in in_batches for example in self._encode(batch)]
        if unweighted := examples.count([]):
            say(f"Left out {unweighted} of the rows in {key}, whose replies all have a weight of 0.")
            self.counts.update(zero_weight=unweighted)
        long = [at for at, one in enumerate(examples) if one and (longest([one]) > most or self._over(rows[at]))]

        def describe() -> str:
            opening = plain_text(rows[long[0]]["prompt"] or rows[long[0]][self.columns[0]])
            return f"The longest has {longest(examples)}, and the first starts {opening!r:.60}."

        cut = self.long_rows.handle(long, are_over, describe, lambda at: self._truncated(rows[at]))
        for at, example in cut.items():
            examples[at] = example or []
        same = {at for at, one in enumerate(examples) if len(one) == 2 and one[0].turns == one[1].turns}
        if same:
            say(
                f"Dropped {len(same)} of the pairs in {key} whose two sides are identical as tokens; "
                f"the length limit made {len(same & cut.keys())} of them so."
            )
        dropped = [*cut.values()].count(None)
        self.counts.update(truncated=len(cut.keys() - same) - dropped, too_long=dropped, identical=len(same))
        return [[] if at in same else example for at, example in enumerate(examples)]

    def _encode(self, rows: Sequence[Row]) -> list[Example]:
        """An example is empty if any of its completions has nothing to train on."""
        sides = zip(*(self.encoder.encode(rows, column) for column in self.columns), strict=True)
        return [_example(row, own) for row, own in zip(rows, sides, strict=True)]

    def _over(self, row: Row) -> bool:
        return self.prompt_limit is not None and self.encoder.prompt_tokens(row) > self.prompt_limit

    def _truncated(self, row: Row) -> tuple[Example | None, list[Loss]]:
        """The prompt loses its start. Where that leaves it under a quarter of the room, completions lose their end."""
        prompt, most = row["prompt"], self.limit.tokens

        def size(start: Prompt) -> int:
            return self.encoder.prompt_tokens(row | {"prompt": start})

        def uncut(start: Prompt) -> Example:
            return self._encode([row | {"prompt": start}])[0]

        def longest_start(fits: Callable[[Prompt], bool]) -> Prompt | None:
            return shortened(prompt, lambda start: not self._over(row | {"prompt": start}) and fits(start))

        start = longest_start(lambda start: longest([uncut(start)]) <= most)
        least = min(size(prompt), most // 4, self.prompt_limit or most)
        if start is None or size(start) < least:
            start = longest_start(lambda start: size(start) <= most // 2) or start
        if start is None and prompt:
            return None, []
        start = start or ""
        sides = [self.encoder.cut(row | {"prompt": start}, column, most) for column in self.columns]
        losses: dict[Loss, bool] = {"start": start != prompt, "end": sides != [one.turns for one in uncut(start)]}
        return _example(row, sides) or None, [loss for loss, is_lost in losses.items() if is_lost]


def _example(row: Row, sides: Sequence[Turns]) -> Example:
    return [Episode(row, 0, turns) for turns in sides] if all(sides) else []
