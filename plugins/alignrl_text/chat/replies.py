"""A reply as the text that a model should write after the prompt that it will really be given.

A template often opens a new reply otherwise than it shows an old one. Its prompt may end in `<think>`, while it
leaves reasoning out of past turns. So the reply is taken from the template where the two agree, is put together where
they do not, and is checked either way.
"""

import re
from itertools import pairwise

from alignrl import UserError
from alignrl_text.chat.dialect import ANSWER, MARK, QUESTION, THINKING_ON, shared_start
from alignrl_text.chat.template import NO_TEXT_BESIDE_CALLS, ChatTemplate, Variables
from alignrl_text.chat.text import Message, plain_text


def write_reply(template: ChatTemplate, history: list[Message], turn: Message, variables: Variables) -> tuple[str, str]:
    """The prompt for a new turn after `history`, and the rest of that turn."""
    dialect, before = template.dialect, template.prompt(history, variables, new_turn=True)
    if template.literal:
        whole = template.render([*history, turn], variables)
        return before, whole[len(before) :] if whole.startswith(before) else turn["content"] + dialect.ending

    (opener, closer), (reasoning, block, answer) = dialect.tags, dialect.split(turn)
    is_open = dialect.is_open(before)
    # The mark shows whether the template wrote the reasoning. With none, it makes the template close an open block.
    marked = dialect.with_reasoning(turn, MARK + reasoning if reasoning or is_open else "", answer)
    text, follows = _after(template, history, before, marked, variables)
    shown = MARK in text
    if reasoning and not (shown and follows) and dialect.thinks and before.rstrip().endswith(closer):
        if variables.keys() & THINKING_ON.keys():
            raise _refusal(turn, "has reasoning, and the chat template's prompt has switched reasoning off")
        template.note("Replies with reasoning are rendered with enable_thinking=true. Use the model that way too.")
        return write_reply(template, history, turn, variables | THINKING_ON)
    text = text.replace(MARK, "", 1)
    if not shown and (block or (is_open and closer not in text)):
        if reasoning and not dialect.thinks and opener not in turn["content"]:
            template.note(f"The chat template has no place for reasoning, so it is trained in {opener} tags.")
        text = _with_block(text, block or opener + dialect.block[1], before if is_open else None, dialect.tags)
    if turn.get("tool_calls"):
        question = next((asked for asked in reversed(history) if asked["role"] == "user"), QUESTION)
        template.check([question, turn], variables | {"tools": None})
    _check_text(template, turn, reasoning, answer, opener * is_open + text)
    return before, text


def _after(
    template: ChatTemplate, history: list[Message], before: str, turn: Message, variables: Variables
) -> tuple[str, bool]:
    """What the template writes for the turn, and whether that follows directly on its prompt for a new turn."""
    whole = template.render([*history, turn], variables)
    if whole.startswith(before):
        return whole[len(before) :], True

    # The history may be shown otherwise once a reply follows it, so take the turn from the shortest conversation.
    def after_question(*replies: Message, **mode: bool) -> str:
        return template.render([QUESTION, *replies], variables, **mode).rpartition(QUESTION["content"])[2]

    prompted = after_question(add_generation_prompt=True)
    opening = prompted.removeprefix(after_question()) or prompted
    first_word = re.split(r"(?<=[>\]:])|\s", opening.lstrip())[0]
    whole, other = after_question(turn), after_question(ANSWER)
    if first_word not in whole:
        raise _refusal(turn, "does not follow on the chat template's own prompt")
    opening, whole, other = (text[text.find(first_word) :] for text in (opening, whole, other))
    if whole.startswith(opening):
        return whole[len(opening) :], True
    header, (opener, _) = shared_start(opening, whole, other), template.dialect.tags
    text = whole[len(header) :]
    return text.lstrip().removeprefix(opener) if opener in opening[len(header) :] else text, False


def _with_block(text: str, block: str, open_prompt: str | None, tags: tuple[str, str]) -> str:
    """The reply with a block of reasoning at its start, in place of any empty one."""
    opener, closer = tags
    text = re.sub(rf"\A\s*(?:{re.escape(opener)})?\s*{re.escape(closer)}\s*", "", text)
    if open_prompt is None:
        return text[: len(text) - len(text.lstrip())] + block + text.lstrip()
    rest = block.removeprefix(opener)
    if rest.lstrip().startswith(closer):
        return rest + text.lstrip()
    return rest.removeprefix(open_prompt.rpartition(opener)[2]) + text.lstrip()


def _check_text(template: ChatTemplate, turn: Message, reasoning: str, answer: str, text: str) -> None:
    """See that a turn's text holds the answer, and that it closes each block of reasoning that it opens."""
    opener, closer = template.dialect.tags
    # Reasoning and answer may mention a tag, but an answer may not begin with one.
    frame = text
    for words in (reasoning, answer.strip()):
        frame = frame.replace(words, "", 1) if opener in words else frame
    tags = re.findall(f"{re.escape(opener)}|{re.escape(closer)}", frame)
    is_unclosed = answer.lstrip().startswith(opener) or (opener, opener) in pairwise([*tags, opener])
    if template.dialect.thinks and is_unclosed:
        raise _refusal(turn, f"opens {opener} and does not close it")
    if answer not in text and "".join(answer.split()) not in "".join(text.split()):
        if not turn.get("tool_calls"):
            template.cannot_show("all of a reply's text", [turn])
        template.note(NO_TEXT_BESIDE_CALLS)


def _refusal(turn: Message, cause: str) -> UserError:
    return UserError(f"The reply {plain_text([turn])!r:.80} {cause}.")
