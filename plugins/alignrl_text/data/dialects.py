"""The many ways in which other tools write a conversation, turned into the one that chat templates take."""

import json
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from alignrl_text.data.cells import decoded, folded, is_empty, is_missing, without_nulls
from alignrl_text.data.columns import SPEAKERS
from alignrl_text.data.conversations import ROLES, USUAL_ROLES, Messages, is_message, is_plain, message
from alignrl_text.data.records import BadRecord

CALL = "function_call"
OTHER_ROLES = {
    **ROLES,
    "prompter": "user",
    "ai": "assistant",
    "tool_call": CALL,
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
EXCHANGES = (
    *SPEAKERS,
    ("user", "bot"),
    ("human", "gpt"),
    ("input", "output"),
    ("question", "answer"),
    ("prompt", "response"),
    ("query", "response"),
)
WEIGHTS = ("weight", "train", "training")
MASKS = {"loss": False, "loss_mask": False, "trainable": False, "masked": True}
"""Other keys that keep a turn from being trained, each with the value that does so."""
ARGUMENTS = ("arguments", "parameters", "args", "input")
THOUGHTS = ("thinking", "reasoning")


def is_conversation(value: Any) -> bool:
    """Stricter than `is_message`, for text that could be any other JSON."""
    roles = (*USUAL_ROLES, *OTHER_ROLES)
    turns = value if isinstance(value, list) and value else [value]
    return all(is_message(turn) and turn.get("role", turn.get("from")) in roles for turn in turns)


def is_exchange(value: Any) -> bool:
    return isinstance(value, Mapping) and any(asker in value and replier in value for asker, replier in SPEAKERS)


def usual_messages(turns: Iterable[Any], padded: bool) -> Messages:
    """`padded` says that objects hold nulls for the keys that they lack."""
    messages: Messages = []
    for turn in turns:
        if is_plain(turn):
            messages.append(turn)
            continue
        if not is_message(turn):
            messages += _exchange(turn)
            continue
        said = _usual_message(without_nulls(turn) if padded else turn)
        if said["role"] == CALL:
            calls = said | {"role": "assistant", "content": "", "tool_calls": _tool_calls(said["content"])}
            # What the assistant says before a call, and calls made together, are one turn.
            before = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
            said = calls | before | {"tool_calls": [*before.get("tool_calls", ()), *calls["tool_calls"]]}
        messages.append(said)
    return messages


def _exchange(turn: Any) -> Messages:
    """A question and its reply in one item."""
    if isinstance(turn, list | tuple) and len(turn) == 2:
        turn = dict(zip(SPEAKERS[0], turn, strict=True))
    named = {folded(key): text for key, text in turn.items()} if isinstance(turn, Mapping) else {}
    for asker, replier in EXCHANGES:
        if asker in named and replier in named:
            said = {"system": named.get("system") or None, "user": named[asker], "assistant": named[replier] or None}
            return [message({"role": role, "content": text}) for role, text in said.items() if text is not None]
    return [message(turn)]


def _usual_message(given: Mapping[str, Any]) -> dict[str, Any]:
    turn = {key: value for key, value in given.items() if not is_missing(value)}
    role = turn.pop("role" if "role" in turn else "from", None)
    role = OTHER_ROLES.get(folded(role), folded(role)) if isinstance(role, str) else role
    content = next((turn.pop(key) for key in ("content", "value", "text") if key in turn), None)
    calls = [turn.pop(key) for key in ("tool_calls", CALL) if key in turn]
    if calls := [call for some in calls if not is_empty(some) for call in _tool_calls(some)]:
        turn["tool_calls"] = calls
    if weights := [turn.pop(key) for key in WEIGHTS if key in turn]:
        if weights[0] not in (0, 1, "0", "1"):
            raise BadRecord(f"a message's weight must be 0 or 1, and one is {weights[0]!r:.80}")
        turn["weight"] = int(weights[0])
    for key, is_off in MASKS.items():
        if turn.get(key) in (False, True):
            turn.setdefault("weight", int(turn.pop(key) != is_off))
    if role == "tool" and isinstance(content, Mapping | Real):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if role == CALL:
        return {"role": role, "content": content, **turn}
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        if thoughts := "".join(_text_of(part) for part in content if part.get("type") in THOUGHTS):
            turn["reasoning_content"] = thoughts
        content = "".join(_text_of(part) for part in content if part.get("type") not in THOUGHTS)
    return message({"role": role, "content": content, **turn})


def _text_of(part: Mapping[str, Any]) -> str:
    kind = str(part.get("type") or "text")
    texts = [part[key] for key in ("text", "value", "content", kind) if isinstance(part.get(key), str)]
    if not texts or not (kind.endswith("text") or kind in THOUGHTS):
        raise BadRecord(f"a message holds something other than text, such as an image: {part!r:.80}")
    return str(texts[0])


def _functions(given: Any) -> list[dict[str, Any]] | None:
    """Tools or calls, each as `{"type": "function", "function": {"name": ...}}`. None if they are neither."""
    given = decoded(given)
    functions = []
    for item in map(decoded, given if isinstance(given, list | tuple) else [given]):
        if not isinstance(item, Mapping):
            return None
        if "function" not in item:
            outside = {"id": item["id"]} if "id" in item else {}
            item = outside | {"function": {key: value for key, value in item.items() if key not in ("id", "type")}}
        if not isinstance(item["function"], Mapping) or not isinstance(item["function"].get("name"), str):
            return None
        functions.append({"type": "function", **item})
    return functions


def usual_tools(given: Any, padded: bool) -> list[dict[str, Any]] | None:
    return _functions(without_nulls(given) if padded else given)


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    calls = _functions(given)
    if not calls:
        raise BadRecord(f"a tool call must be JSON with a `name` and `arguments`, and one is {given!r:.80}")
    for call in calls:
        function = dict(call["function"])
        # OpenAI stores the arguments as JSON text, which a template would quote a second time.
        arguments = decoded(next(filter(None, [function.pop(key, None) for key in ARGUMENTS]), {}))
        if not isinstance(arguments, Mapping):
            raise BadRecord(f"a tool call's arguments must be a JSON object, and one has {arguments!r:.80}")
        call["function"] = function | {"arguments": arguments}
    return calls


def usual_history(given: Any, padded: bool) -> Messages | None:
    """Earlier turns, or None if that is not what the cell holds."""
    try:
        return usual_messages(given, padded) if isinstance(given, list | tuple) else None
    except BadRecord:
        return None
