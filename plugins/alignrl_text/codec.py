"""To be removed once its importers use `alignrl_text.chat`."""

from typing import Any

from alignrl_text import chat
from alignrl_text.chat import plain_text, shortened, tokenize  # noqa: F401


def apply_template(tokenizer: Any, messages: Any) -> str:
    return chat.ChatTemplate(tokenizer, literal=True).render(messages, {})


def token_counts(prompts: Any, encode: Any, limit: int) -> Any:
    rows = [{"prompt": prompt} for prompt in prompts]
    return chat.token_counts(rows, lambda some: encode([row["prompt"] for row in some]), limit)
