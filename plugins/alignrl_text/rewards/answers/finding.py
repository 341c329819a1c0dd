"""Finding the one final answer in a text, so that listing many earns nothing."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Literal, NamedTuple

from alignrl_text.rewards.answers.notation import FUNCTIONS, NUMBER, as_words, cleaned, plain_number, split_expression

Search = Literal["anywhere", "marked", "whole"]

LONGEST_LINE = 2000
MOST_PHRASES = 20
"""Only this many phrases are read, so that a model that loops costs no time."""
_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_OPENS = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|<\|(?:begin_of|start)_{_THOUGHT}\|>|<\|channel\|?>(?:analysis|thought)", re.IGNORECASE
)
_THOUGHT_CLOSES = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|<\|end_(?:of_)?{_THOUGHT}\|>|<\|channel\|>final<\|message\|>|<channel\|>", re.IGNORECASE
)
_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>")
_HASHES = re.compile(r"(?<!#)####(?!#)")
_HEADING = re.compile(r"(?:\d+[.)]\s+\**)?[^\W\d]{3}|\d+[.)]\s+\**[^\W\d]")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_PHRASE = re.compile(r"\banswer\**(?: is\b:?|:)", re.IGNORECASE)
_BARE_BOX = re.compile(r"\\boxed +([^\s{$]+)")
_BRACE = re.compile(r"\\\\?(?:boxed|fbox) ?\{|\\[\\{}]|[{}]")
_BETWEEN_BOXES = re.compile(r",? ?(?:,|and|or|\\text\{ ?(?:and|or) ?\})")
_FORMULA = re.compile(r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]+)\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]])+)\\[)\]]")


class Place(NamedTuple):
    """A stretch of text that holds an answer."""

    text: str
    in_sentence: bool
    """Whether other words may follow the answer, as they may after "the answer is" but not in a box."""


def without_reasoning(text: str) -> str:
    """What follows the model's thoughts, less its special tokens. A thought that never ends gives no answer."""
    return _MARKER.sub("\n", _THOUGHT_OPENS.split(_THOUGHT_CLOSES.split(text)[-1])[0])


def _line_after(mark: re.Match[str]) -> Place:
    return Place(cleaned(mark.string[mark.end() : mark.end() + LONGEST_LINE]).partition("\n")[0], True)


def _last_box(text: str) -> Iterator[Place]:
    """Boxes that are listed side by side are one answer with several parts."""
    if "box" not in text:
        return
    text = _BARE_BOX.sub(r"\\boxed{\1}", text)
    opened: list[re.Match[str]] = []
    parts: list[str] = []
    end = 0
    for brace in _BRACE.finditer(text):
        if brace[0] == "{" or "box" in brace[0]:
            opened.append(brace)
        elif brace[0] == "}" and opened:
            start = opened.pop()
            if "box" in start[0] and (content := text[start.end() : brace.start()].strip()):
                is_listed = _BETWEEN_BOXES.fullmatch(cleaned(text[end : start.start()][:LONGEST_LINE]))
                parts, end = [*parts, content] if is_listed else [content], brace.end()
    if parts:
        yield Place(", ".join(dict.fromkeys(parts)), False)


def _phrases(text: str) -> Iterator[Place]:
    return map(_line_after, reversed([*_PHRASE.finditer(text)][-MOST_PHRASES:]))


def places(text: str, search: Search) -> Iterator[Place]:
    """Where the text says that its answer is, the likeliest first.

    The first `####` counts, since a model that runs on invents further problems. One that may be a Markdown
    heading counts only where nothing else is marked.
    """
    hashes = [*map(_line_after, _HASHES.finditer(text))]
    tags = [Place(inside, False) for inside in _TAG.findall(text)[-1:]]
    headings = [place for place in hashes if _HEADING.match(place.text)]
    marked = chain((place for place in hashes if not _HEADING.match(place.text)), tags, _last_box(text), headings)
    for place in chain(marked, _phrases(text) if search == "anywhere" else ()):
        if place.text.strip():
            yield next(chain(_last_box(place.text), _phrases(place.text)), place)


def find_words(text: str, search: Search) -> Place | None:
    text = without_reasoning(text)
    whole = Place(text, False)
    return whole if search == "whole" else next(places(text, search), whole if search == "anywhere" else None)


def find_expression(text: str, search: Search, *, is_number: bool) -> tuple[str, str]:
    """The answer as mathematics, or an empty one, and the words after it. `is_number` is true of the right answer."""
    text = without_reasoning(text)
    if search == "whole":
        return split_expression(text, in_sentence=False)
    for place in places(text, search):
        expression, words = split_expression(place.text, in_sentence=place.in_sentence)
        if not place.in_sentence:
            return (expression, words) if expression else _last_expression(place.text, is_number)
        if expression and (not is_number or re.search(r"[\d\\π½¼¾]", expression)):
            return expression, words
    return _last_expression(text, is_number) if search == "anywhere" else ("", "")


def _last_expression(text: str, is_number: bool) -> tuple[str, str]:
    """The last number, with the whole of a formula that it is part of."""
    for formula in [*_FORMULA.finditer(text)][-1:]:
        if not re.search(r"\d", text[formula.end() :]) and (not is_number or re.search(r"\d", formula[0])):
            found = split_expression("".join(formula.groups("")), in_sentence=False)
            if found[0]:
                return found
    if not is_number and (found := split_expression(text, in_sentence=False))[0]:
        return found
    text = cleaned(text)
    for number in [*NUMBER.finditer(text)][-1:]:
        before = text[: number.start()]
        attached = before.split()[-1] if before[-1:].strip() else ""
        start = number.start() - len(attached) * bool(re.search(rf"[\\^√π]|\d\*|(?:{FUNCTIONS})\(", attached))
        return split_expression(text[start : start + LONGEST_LINE], in_sentence=True)
    return "", ""


def find_answer(text: str, search: Search = "anywhere", *, numeric: bool = True) -> Decimal | str | None:
    """A completion's answer: a plain number's value, another expression as written, or with `numeric=False` words."""
    if not numeric:
        place = find_words(text, search)
        return None if place is None else as_words(place.text)
    expression, _ = find_expression(text, search, is_number=True)
    value = plain_number(expression)
    return (expression or None) if value is None else value
