"""Messages and transcripts: one spelling for them, and where the prompt ends."""

import re
from collections.abc import Mapping
from typing import Any

from alignrl_text.data.records import BadRecord, Prompt
from alignrl_text.prefixes import common_prefix

Messages = list[dict[str, Any]]

USUAL_ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
USUAL_KEYS = frozenset(("role", "content", "name", "weight", "tool_calls", "tool_call_id", *REASONING_FIELDS))
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_OPENING = re.compile(r"\s*(?:Human|User|System):")
_REPLY = re.compile(r"\nAssistant:")


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def is_plain(turn: Any) -> bool:
    """The commonest turn, which needs no rewriting."""
    return (
        type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in USUAL_ROLES
    )


def message(turn: Any) -> dict[str, Any]:
    """A turn in the `role`/`content` or the ShareGPT `from`/`value` spelling, in the first."""
    if is_plain(turn):
        return {"role": turn["role"], "content": turn["content"]}
    if not is_message(turn):
        raise BadRecord(f"a message needs `role` and `content`, or `from` and `value`, and one is {turn!r:.80}")
    role_key, content_key = ("role", "content") if "role" in turn else ("from", "value")
    role, content = turn[role_key], turn.get(content_key)
    if content is None and turn.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise BadRecord("a message holds something other than text, such as an image")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRecord(f"a message's `{role_key}` and `{content_key}` must be text, and one is {turn!r:.80}")
    # Arrow gives every turn the keys of all the others, filled with nulls.
    extra = {key: value for key, value in turn.items() if key not in (role_key, content_key) and value is not None}
    return {"role": ROLES.get(role.lower(), role.lower()), "content": content, **extra}


def as_messages(text: Prompt, role: str = "user") -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_transcript(text: Prompt) -> bool:
    return isinstance(text, str) and bool(_OPENING.match(text) and _REPLY.search(text))


def split_transcripts(*transcripts: str) -> list[Prompt]:
    """The prompt, up to the last `Assistant:` that all share, and then the rest of each. No character is lost."""
    cut = max((reply.end() for reply in _REPLY.finditer(common_prefix(*transcripts))), default=0)
    return [transcripts[0][:cut], *(transcript[cut:] for transcript in transcripts)]


def split_conversations(*conversations: Messages) -> list[Prompt]:
    """The prompt, up to the last shared turn that the assistant has to answer, and then the rest of each."""
    first, cut = conversations[0], 0
    for index in range(min(map(len, conversations)) - 1):
        if any(other[index] != first[index] for other in conversations[1:]):
            break
        if first[index]["role"] != "assistant":
            cut = index + 1
    return [first[:cut] or "", *(conversation[cut:] for conversation in conversations)]
