"""Fitting rows to a limit in tokens, for RL and supervised training alike. Whatever is cut or dropped is told."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from alignrl import UserError
from alignrl_text.chat.lengths import HOW_TO_FIT, shortened, token_counts
from alignrl_text.chat.renderer import Renderer
from alignrl_text.data import Prompt, Row, selected
from alignrl_text.data.packed import LazySequence

LongPrompts = Literal["error", "drop", "truncate"]
Loss = Literal["start", "end"]
LOSSES: dict[Loss, str] = {"start": "lost the start of their prompt", "end": "lost the end of a completion"}


class Limit(NamedTuple):
    tokens: int
    reason: str
    """Where it comes from, for messages."""

    def at_most(self, tokens: int | None, reason: str) -> Limit:
        return Limit(tokens, reason) if tokens is not None and tokens < self.tokens else self

    def __str__(self) -> str:
        return f"{self.tokens} tokens ({self.reason})"


@dataclass(frozen=True)
class LongRows:
    """What `task.long_prompts` says to do with the rows that are over a limit."""

    handling: LongPrompts
    say: Callable[[str], None]

    def handle[T](
        self,
        long: Sequence[int],
        are_over: str,
        describe: Callable[[], str],
        truncate: Callable[[int], tuple[T | None, Sequence[Loss]]],
    ) -> dict[int, T | None]:
        """For each long row, what `truncate` leaves of it, or None if it is dropped.

        `are_over` follows their count in a sentence, and `describe` helps the user to find them.
        """
        if not long:
            return {}
        if self.handling == "error":
            raise UserError(f"{len(long)} {are_over}. {describe()} {HOW_TO_FIT}")
        results = {at: truncate(at) if self.handling == "truncate" else (None, ()) for at in long}
        losses = Counter(loss for left, lost in results.values() if left is not None for loss in lost)
        dropped = sum(left is None for left, _ in results.values())
        cuts = "".join(f"{losses[loss]} {text}, " for loss, text in LOSSES.items() if losses[loss])
        self.say(f"{len(long)} {are_over}: {cuts}{'and ' if cuts else ''}{dropped} were dropped.")
        return {at: left for at, (left, _) in results.items()}


def fit_prompts(
    rows: Sequence[Row], renderer: Renderer, limit: Limit, long_rows: LongRows, key: str
) -> tuple[Sequence[Row], Sequence[Row], int]:
    """The rows with no prompt over the limit, the same rows before any cut, and a bound on the longest prompt."""

    def truncate(at: int) -> tuple[Prompt | None, Sequence[Loss]]:
        def fits(prompt: Prompt) -> bool:
            return len(renderer.encode([rows[at] | {"prompt": prompt}])[0]) <= limit.tokens

        return shortened(rows[at]["prompt"], fits), ["start"]

    are_over = f"of the {len(rows)} prompts in {key} are over {limit}"
    counts = token_counts(rows, renderer.encode, limit.tokens, refusal=are_over * (long_rows.handling == "error"))
    long = np.flatnonzero(counts > limit.tokens).tolist()
    cut = long_rows.handle(
        long, are_over, lambda: f"The first is row {long[0] + 1}, and the longest has {counts.max()}.", truncate
    )
    if not cut:
        return rows, rows, int(counts.max())
    kept = np.delete(np.arange(len(rows)), [at for at in long if cut[at] is None])
    if not len(kept):
        raise UserError(f"No prompt is left: {len(long)} {are_over}.")
    uncut = selected(rows, kept)
    if len(kept) + len(long) == len(rows):
        return uncut, uncut, int(counts[kept].max())
    fitted = LazySequence(lambda at: rows[at] | {"prompt": cut[at]} if at in cut else rows[at], range(len(rows)))
    return selected(fitted, kept), uncut, limit.tokens
