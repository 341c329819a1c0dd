"""Turning prompts into the ids that a model should see, and its ids back into text."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from alignrl import UserError
from alignrl_text.data import Prompt, as_messages
from alignrl_text.sequences import Ids

ALWAYS_COUNTED = 2000
"""`token_counts` is exact for this many of the longest prompts."""
TOKENIZER_BATCH = 1024
DECODING_CONTEXT = 4


def plain_text(prompt: Prompt) -> str:
    """The words alone, with no model's markers."""
    return prompt if isinstance(prompt, str) else "\n".join(str(turn.get("content") or "") for turn in prompt)


def apply_template(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except (TemplateError, ValueError, TypeError) as error:
        raise UserError(f"The model's chat template refuses {plain_text(messages)!r:.80}: {error}") from error


def tokenize(tokenizer: Any, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
    ids: list[list[int]] = []
    for start in range(0, len(texts), TOKENIZER_BATCH):
        batch = list(texts[start : start + TOKENIZER_BATCH])
        ids += tokenizer(batch, add_special_tokens=special, return_attention_mask=False, verbose=False)["input_ids"]
    return ids


class Codec:
    """A policy's tokenizer, with its chat template if that is in use."""

    def __init__(self, tokenizer: Any, *, chat: bool) -> None:
        self.tokenizer, self.chat = tokenizer, chat
        self.bos = tokenizer.bos_token_id
        with_special, without = (tokenize(tokenizer, ["a"], special=special)[0] for special in (True, False))
        self.adds_bos = with_special[:1] == [self.bos] and without[:1] != [self.bos]

    def render(self, prompt: Prompt) -> str:
        """The text that the model reads. A conversation that ends in the assistant's turn is continued."""
        if isinstance(prompt, str) and not self.chat:
            return prompt
        if self.tokenizer.chat_template is None:
            raise UserError(
                "The data holds conversations, but the model has no chat template. Use a chat model, or plain text."
            )
        messages = as_messages(prompt)
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        return apply_template(
            self.tokenizer, messages, add_generation_prompt=not continues, continue_final_message=continues
        )

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Ids with exactly one BOS if the tokenizer uses one, and none of the end markers that it may add."""
        return [self.opened(ids) for ids in tokenize(self.tokenizer, [self.render(prompt) for prompt in prompts])]

    def opened(self, ids: list[int]) -> list[int]:
        """A rendered prompt's ids, after the token that starts a text if they need it."""
        if ids and not (self.adds_bos and ids[0] != self.bos):
            return ids
        start = self.tokenizer.eos_token_id if self.bos is None else self.bos
        if start is None:
            raise UserError("A prompt is empty, and the tokenizer has no token to start a text with.")
        return [start, *ids]

    def decode(self, prompt: Prompt, prompt_ids: Ids, ids: Ids) -> str:
        """A completion's text. After plain text it keeps its leading space, which some tokenizers drop."""
        context = list(prompt_ids[-DECODING_CONTEXT:]) if isinstance(prompt, str) and not self.chat else []
        before, text = (self._decode(part) for part in (context, [*context, *ids]))
        return text[len(before) :] if text.startswith(before) else self._decode(ids)

    def _decode(self, ids: Ids) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def token_counts(
    prompts: Sequence[Prompt], encode: Callable[[Sequence[Prompt]], Sequence[Ids]], limit: int
) -> NDArray[np.int64]:
    """Each prompt's length in tokens, or an upper bound on it where even the bound is within the limit.

    No token is shorter than a byte, so a million short prompts need no tokenizing.
    """
    overheads: dict[tuple[str, ...] | None, int] = {}

    def bound(prompt: Prompt) -> int:
        if not isinstance(prompt, str) and any(turn.keys() != {"role", "content"} for turn in prompt):
            return limit + 1
        roles = None if isinstance(prompt, str) else tuple(turn["role"] for turn in prompt)
        if roles not in overheads:
            skeleton: Prompt = "." if roles is None else [{"role": role, "content": "."} for role in roles]
            overheads[roles] = len(encode([skeleton])[0]) + 2 * len(roles or ".")
        return overheads[roles] + len(plain_text(prompt).encode(errors="replace"))

    counts = np.fromiter(map(bound, prompts), np.int64, len(prompts))
    doubtful = np.argsort(-counts, kind="stable")[: max(ALWAYS_COUNTED, int((counts > limit).sum()))]
    for start in range(0, len(doubtful), TOKENIZER_BATCH):
        rows = doubtful[start : start + TOKENIZER_BATCH]
        counts[rows] = [len(ids) for ids in encode([prompts[row] for row in rows])]
    return counts


def shortened(prompt: Prompt, fits: Callable[[Prompt], bool]) -> Prompt | None:
    """The prompt less as much of its start as it must lose to fit, or None if even nothing is too much.

    A conversation keeps all its turns, and so its role markers. Its system turns lose their words last.
    """
    turns = as_messages(prompt)
    order = sorted(range(len(turns)), key=lambda index: turns[index]["role"] == "system")

    def without(characters: int) -> Prompt:
        cut = [dict(turn) for turn in turns]
        for index in order:
            content = cut[index]["content"]
            cut[index]["content"], characters = content[characters:], max(0, characters - len(content))
        return str(cut[0]["content"]) if isinstance(prompt, str) else cut

    total = sum(len(turn["content"]) for turn in turns)
    lost = bisect.bisect_left(range(total + 1), True, key=lambda characters: fits(without(characters)))
    return without(lost) if lost <= total else None
