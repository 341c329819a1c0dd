"""Turning a record's parts into a prompt and what follows it."""

from numbers import Real
from typing import Any

from pydantic_core import from_json

from alignrl_text.data.cells import is_missing
from alignrl_text.data.conversations import (
    as_messages,
    is_message,
    is_transcript,
    message,
    split_conversations,
    split_transcripts,
)
from alignrl_text.data.records import BadRecord, Conversation, Prompt, Row


def _text(value: Any, part: str) -> Prompt:
    """A part's value as plain text or messages."""
    if type(value) is str:
        return value
    if is_missing(value):
        raise BadRecord(f"the {part} is empty")
    if isinstance(value, str) or (isinstance(value, Real) and not isinstance(value, bool)):
        return str(value)
    if is_message(value):
        return [message(value)]
    if isinstance(value, list | tuple) and value:
        return [message(turn) for turn in value]
    raise BadRecord(f"the {part} must be text or a list of messages, and it is {value!r:.80}")


def shaped(parts: dict[str, Any], unused: set[str]) -> Row:
    """Adds to `unused` each part that the row has no place for."""
    given = {part: value for part, value in parts.items() if not is_missing(value)}
    paired = "chosen" in given or "rejected" in given
    row: Row = {}
    if "messages" in given:
        conversation = _conversation(given["messages"])
        row = {"prompt": conversation} if paired else _exchange(conversation)
    elif "text" in parts:
        text = _text(parts["text"], "text")
        row = (
            {"prompt": "", "completion": text} if isinstance(text, str) and not is_transcript(text) else _exchange(text)
        )
    elif "prompt" in given or ("prompt" in parts and not paired):
        row["prompt"] = _text(parts["prompt"], "prompt")
        if given.get("input", "") != "":
            row["prompt"] = _joined(row["prompt"], _text(given["input"], "input"))
        context = given.pop("context", "") if isinstance(row["prompt"], str) else ""
        if context and context not in row["prompt"]:
            row["prompt"] = _joined(context, row["prompt"])
        if "history" in given:
            row["prompt"] = [*given.pop("history"), *as_messages(row["prompt"])]
    elif paired or "completion" in given:
        row["prompt"] = ""
    else:
        raise BadRecord("the row has no text")

    unused |= given.keys() & {"context", "history"}
    is_whole = not paired and "messages" in given and isinstance(row["prompt"], list)
    is_whole |= isinstance(row.get("completion"), list)
    if "completion" in given and "completion" not in row and _can_be_said(given["completion"]):
        row["completion"] = _text(given["completion"], "completion")
        is_whole = "history" in parts
    elif "completion" in given:
        unused.add("completion")
    if paired:
        row |= _pair(row["prompt"], _text(parts["chosen"], "chosen"), _text(parts["rejected"], "rejected"))
    if not isinstance(system := given.get("system", ""), str):
        unused.add("system")
    elif system.strip():
        turns = as_messages(row["prompt"], "user") if row["prompt"] else []
        if not turns or turns[0]["role"] != "system":
            row["prompt"] = [*as_messages(system, "system"), *turns]
        elif turns[0]["content"] != system:
            unused.add("system")
    if row["prompt"] and not all(isinstance(text, str) for text in row.values()):
        row = {part: as_messages(text, "user" if part == "prompt" else "assistant") for part, text in row.items()}
    return Conversation(row) if is_whole else row


def _can_be_said(answer: Any) -> bool:
    """False for an answer that only a reward can use, such as a list of triples."""
    if isinstance(answer, str | Real):
        return not isinstance(answer, bool)
    first = answer[0] if isinstance(answer, list | tuple) and answer else None
    return is_message(first) or is_message(answer)


def _joined(instruction: Prompt, context: Prompt) -> Prompt:
    if not isinstance(instruction, str) or not isinstance(context, str):
        raise BadRecord("an instruction and its input must both be plain text")
    return f"{instruction}\n\n{context}"


def _conversation(value: Any) -> Prompt:
    """A table's cell can hold messages only as JSON."""
    if isinstance(value, str) and not is_transcript(value):
        try:
            value = from_json(value)
        except ValueError as error:
            raise BadRecord(f"the messages are neither JSON nor a Human/Assistant transcript ({error})") from None
    return _text(value, "conversation")


def _exchange(conversation: Prompt) -> Row:
    """A whole conversation, with its last reply taken out of the prompt."""
    if isinstance(conversation, str):
        prompt, completion = split_transcripts(conversation)
        return {"prompt": prompt, "completion": completion} if str(completion).strip() else {"prompt": conversation}
    if conversation[-1]["role"] != "assistant":
        return {"prompt": conversation}
    prompt, completion = split_conversations(conversation)
    return {"prompt": prompt, "completion": completion}


def _pair(prompt: Prompt, chosen: Prompt, rejected: Prompt) -> Row:
    """Where the two sides are whole conversations, the prompt is what they share."""
    texts: list[Prompt] = [prompt, chosen, rejected]
    if isinstance(chosen, str) and isinstance(rejected, str):
        if is_transcript(chosen) and is_transcript(rejected):
            texts = split_transcripts(chosen, rejected)
    elif isinstance(chosen, str) or isinstance(rejected, str):
        raise BadRecord("one of chosen and rejected is plain text, and the other is messages")
    elif chosen[0]["role"] in ("system", "user"):
        texts = split_conversations(chosen, rejected)
    return dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
