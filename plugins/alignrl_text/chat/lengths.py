"""How many tokens prompts take, found with as little tokenizing as possible, and cutting them to fit."""

import bisect
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from alignrl import UserError
from alignrl_text.chat.text import batches, plain_text
from alignrl_text.data import Prompt, Row, as_messages, selected, tools_of
from alignrl_text.episode import Ids

ALWAYS_COUNTED = 2000
"""`token_counts` is exact for this many of the longest prompts."""
HUGE_CHARACTERS = 20_000
CHARACTERS_PER_TOKEN = 4
"""About what ordinary text has."""
REFUSAL_CHARACTERS = 1_000_000
"""How much text a refusal may tokenize for its count, which takes about half a second."""
HOW_TO_FIT = "Set task.long_prompts=drop or task.long_prompts=truncate."


def token_counts(
    rows: Sequence[Row], encode: Callable[[Sequence[Row]], Sequence[Ids]], limit: int, *, refusal: str = ""
) -> NDArray[np.int64]:
    """Each prompt's length in tokens, or an upper bound on it where even the bound is within the limit.

    No token is shorter than a byte, so a million short prompts need no tokenizing. With a `refusal`, huge prompts go
    to `refuse_huge_rows` first.
    """
    overheads: dict[tuple[str, ...] | None, int] = {}

    def bound(row: Row) -> int:
        prompt = row["prompt"]
        size = len(plain_text(prompt).encode(errors="replace"))
        has_variables = "chat_template_kwargs" in row or ("tools" in row and tools_of(row))
        if has_variables or (not isinstance(prompt, str) and any(t.keys() != {"role", "content"} for t in prompt)):
            return limit + 1 + size
        roles = None if isinstance(prompt, str) else tuple(turn["role"] for turn in prompt)
        if roles not in overheads:
            skeleton: Prompt = "." if roles is None else [{"role": role, "content": "."} for role in roles]
            encode([{"prompt": _ending(prompt, limit)}])  # so that a template's refusal quotes the row's own words
            overheads[roles] = len(encode([{"prompt": skeleton}])[0]) + 2 * len(roles or ".")
        return overheads[roles] + size

    counts = np.fromiter(map(bound, rows), np.int64, len(rows))
    if refusal:
        huge = selected(rows, np.flatnonzero(counts > max(limit, HUGE_CHARACTERS)))
        refuse_huge_rows(huge, ["prompt"], lambda row: len(encode([row])[0]), limit, refusal)
    doubtful = np.argsort(-counts, kind="stable")[: max(ALWAYS_COUNTED, int((counts > limit).sum()))]
    for batch in batches(doubtful.tolist(), counts.item):
        counts[batch] = [len(ids) for ids in encode([rows[at] for at in batch])]
    return counts


def refuse_huge_rows(
    rows: Sequence[Row], parts: Sequence[str], tokens: Callable[[Row], int], limit: int, refusal: str
) -> None:
    """Refuse rows that are far too long from the ends of their `parts`, since tokenizing them all would take minutes.

    `refusal` finishes a sentence that begins "At least 3".
    """
    usual, sizes = CHARACTERS_PER_TOKEN * limit, (sum(_characters(row[part]) for part in parts) for row in rows)
    huge = {at: size for at, size in enumerate(sizes) if size > max(usual, HUGE_CHARACTERS)}
    if sum(huge.values()) <= REFUSAL_CHARACTERS:
        return
    kept = 2 * usual
    over = (at for at in huge if tokens(rows[at] | {part: _ending(rows[at][part], kept) for part in parts}) > limit)
    if long := list(islice(over, max(1, REFUSAL_CHARACTERS // kept))):
        texts = [plain_text(rows[long[0]][part]) for part in parts]
        raise UserError(
            f"At least {len(long)} {refusal}. One has {huge[long[0]]:,} characters, and starts "
            f"{next(filter(None, texts))[:60]!r}. {HOW_TO_FIT}"
        )


def shortened(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt | None:
    """The prompt without as much of its start as it must lose to fit, or None if even nothing is too much."""
    total = _characters(prompt)
    lost = bisect.bisect_left(range(total + 1), True, key=lambda lost: fits(_ending(prompt, total - lost)))
    return _ending(prompt, total - lost) if lost <= total else None


def _characters(prompt: Prompt) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(turn["content"]) for turn in prompt)


def _ending(prompt: Prompt, characters: int) -> Prompt:
    """A conversation keeps all its turns, and so its role markers. Its system turns lose their words last."""
    turns, excess = [dict(turn) for turn in as_messages(prompt)], max(0, _characters(prompt) - characters)
    for turn in sorted(turns, key=lambda turn: turn["role"] == "system"):
        turn["content"], excess = turn["content"][excess:], max(0, excess - len(turn["content"]))
    return str(turns[0]["content"]) if isinstance(prompt, str) else turns
