"""A run's rows: their digest, their order, and fitting their prompts to the model."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from alignrl import Setup, UserError
from alignrl_text.chat import HOW_TO_FIT, Renderer, shortened, token_counts
from alignrl_text.data import Prompt, Row, selected
from alignrl_text.data.packed import LazySequence

LongPrompts = Literal["error", "drop", "truncate"]


def rows_digest(rows: Sequence[Row]) -> str:
    def fallback(value: object) -> object:
        # An arbitrary object's repr holds its address, which differs on every run.
        stable = type(value).__repr__ is not object.__repr__ and not callable(value)
        return (
            sorted(map(repr, value))
            if isinstance(value, set | frozenset)
            else repr(value)
            if stable
            else type(value).__name__
        )

    # Saved runs have the digest of JSON lists of 10,000 rows. Long rows would fill the memory, so they go in pieces.
    hasher = xxhash.xxh3_128()
    for start in range(0, len(rows), 10_000):
        for at in range(start, min(start + 10_000, len(rows)), 100):
            text = json.dumps(rows[at : at + 100], default=fallback, skipkeys=True)
            hasher.update((("[" if at == start else ", ") + text[1:-1]).encode())
        hasher.update(b"]\0")
    return hasher.hexdigest()


def shuffled_stream[T](rows: Sequence[T], run: Setup) -> Callable[[int, int], list[T]]:
    """A function from an iteration and a count to that iteration's rows. Each epoch has its own order.

    The position follows from the iteration, so there is nothing to save for a resume.
    """

    @lru_cache(maxsize=2)
    def order(epoch: int) -> NDArray[np.int64]:
        return run.rng("data order", epoch).permutation(len(rows))

    def take(iteration: int, count: int) -> list[T]:
        places = (divmod(place, len(rows)) for place in range((iteration - 1) * count, iteration * count))
        return [rows[order(epoch)[index]] for epoch, index in places]

    return take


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
