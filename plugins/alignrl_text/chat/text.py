"""Text with no chat template: a prompt's words, and their token ids."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from alignrl_text.data import Prompt
from alignrl_text.data.conversations import REASONING_FIELDS

Message = dict[str, Any]

BATCH_SIZE = 1024
BATCH_CHARACTERS = 4_000_000
"""A tokenizer takes some forty bytes for each character of a batch."""


def reasoning_of(turn: Message) -> str:
    return next((turn[field] for field in REASONING_FIELDS if turn.get(field) and isinstance(turn[field], str)), "")


def plain_text(prompt: Prompt) -> str:
    """The words alone, with no model's markers."""
    return prompt if isinstance(prompt, str) else "\n".join(map(_words, prompt))


def _words(turn: Message) -> str:
    content = str(turn.get("content") or "")
    if turn.keys() <= {"role", "content"}:
        return content
    calls = [json.dumps(call.get("function", call), default=str) for call in turn.get("tool_calls") or ()]
    return "\n".join(filter(None, [reasoning_of(turn), content, *calls]))


def batches[T](items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """The items in order, as many at a time as a tokenizer should get."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if len(batch) == BATCH_SIZE or size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def tokenize(tokenizer: Any, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
    ids: list[list[int]] = []
    for batch in batches(texts, len):
        ids += tokenizer(batch, add_special_tokens=special, return_attention_mask=False, verbose=False)["input_ids"]
    return ids
