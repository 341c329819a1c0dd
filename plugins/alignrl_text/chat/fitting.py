"""Fitting rows to a limit in tokens. Whatever is cut or dropped is counted and told."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from alignrl import UserError
from alignrl_text.chat import HOW_TO_FIT, Renderer, shortened, token_counts
from alignrl_text.data import Prompt, Row, selected
from alignrl_text.data.packed import LazySequence

LongPrompts = Literal["error", "drop", "truncate"]


def fit_prompts(
    rows: Sequence[Row],
    renderer: Renderer,
    limit: int,
    reason: str,
    handling: LongPrompts,
    key: str,
    say: Callable[[str], None],
) -> tuple[Sequence[Row], Sequence[Row], int]:
    """The rows with no prompt over `limit` tokens, the same rows before any cut, and a bound on the longest prompt.

    `reason` explains the limit.
    """

    def truncated(row: Row) -> Prompt | None:
        return shortened(row["prompt"], lambda prompt: len(renderer.encode([row | {"prompt": prompt}])[0]) <= limit)

    are_over = f"of the {len(rows)} prompts in {key} are over {limit} tokens ({reason})"
    counts = token_counts(rows, renderer.encode, limit, refusal=are_over if handling == "error" else "")
    long = np.flatnonzero(counts > limit).tolist()
    if not long:
        return rows, rows, int(counts.max())
    found = f"{len(long)} {are_over}"
    if handling == "error":
        raise UserError(f"{found}. The first is row {long[0] + 1}, and the longest has {counts.max()}. {HOW_TO_FIT}")
    cut = {at: truncated(rows[at]) if handling == "truncate" else None for at in long}
    kept = np.delete(np.arange(len(rows)), [at for at in long if cut[at] is None])
    dropped = len(rows) - len(kept)
    say(f"{found}: {len(long) - dropped} lost their start and {dropped} were dropped.")
    if dropped == len(rows):
        raise UserError(f"No prompt is left: {found}.")
    uncut = selected(rows, kept)
    if dropped == len(long):
        return uncut, uncut, int(counts[kept].max())
    fitted = LazySequence(lambda at: rows[at] | {"prompt": cut[at]} if at in cut else rows[at], range(len(rows)))
    return selected(fitted, kept), uncut, limit
