"""Comparing an answer with the right one: words as text, plain numbers by value, and the rest by algebra."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Self

from alignrl_text.rewards.answers.algebra import are_equivalent
from alignrl_text.rewards.answers.finding import Search, find_expression, find_words, places, without_reasoning
from alignrl_text.rewards.answers.notation import as_words, plain_number, split_expression, unstyled

FEWEST_PLACES, MOST_PLACES = 6, 12
"""A decimal equals an endless one if it is right to at least the fewest places."""
# Algebra would take a date, a time or a range for a sum, and H2O for a product.
_SEQUENCE = re.compile(r"\d+(?:[-–:./]\d+)+|\d+(?: \d+)+")
_NOT_MATHS = re.compile(rf"{_SEQUENCE.pattern}|(?![a-z]\d$)(?=.*[A-Za-z]\d)[A-Za-z\d -]+|\(?[A-Za-z]\)?|[A-Za-z ,.'-]+")
_SUBTRACTION = re.compile(r"-?[a-z]{1,2}(?: ?- ?[a-z]{1,2})+|-[a-z]")
_UNIT = re.compile(r"(?:[a-z][a-zA-Z./^{}\d]*(?: |$)){1,3}|[A-Z]")
_SPELLING = re.compile(r"square|cubic|[\s^{}23²³]")
_CHOICE = re.compile(r"\(?([a-z])(?:\)|[.:] )(?!\W*(?:or|and|[a-z])\b).*")
_ARITHMETIC = re.compile(r"(?!\d+ \d)(?:[\d .,+\-*/×÷·^(){}]|\\times|\\cdot|\\div)+")
_NUMERALS = re.compile(r"\d+")


@dataclass(frozen=True)
class Expected:
    """A right answer."""

    words: str
    expression: str = ""
    """Empty where the answer is not mathematics."""
    unit: str = ""

    @classmethod
    def of(cls, given: str) -> Self:
        """From the answer alone, or from a worked solution that marks it."""
        given = without_reasoning(given)
        text = next((place.text for place in places(given, "anywhere")), given)
        expression, rest = split_expression(text, in_sentence=False)
        unit = unstyled(rest)
        is_text = _NOT_MATHS.fullmatch(expression) and not _SUBTRACTION.fullmatch(expression)
        if (is_text and plain_number(expression) is None) or (unit and not _UNIT.fullmatch(unit)):
            return cls(as_words(text))
        # Words among the numbers, as in "2 cats, 3 dogs", would be multiplied.
        if not rest and re.search(r"[A-Za-z]{3}", re.sub(r"\\(?:begin|end)\{\w+|\\\w+|\w+\(", "", expression)):
            return cls(as_words(text), expression if "\\" in expression or "^" in expression else "")
        return cls(as_words(text), expression, as_words(unit))

    def is_given_by(self, completion: str, search: Search, prompt: str) -> bool:
        right = plain_number(self.expression)
        if right is None and self._has_words(completion, search):
            return True
        if not self.expression:
            return False
        expression, words = find_expression(completion, search, is_number=right is not None)
        if not expression or not self._has_unit(words, search):
            return False
        if right is not None and "," not in expression.rpartition("=")[0] and not re.search("[<>!]=", expression):
            expression = expression.rpartition("=")[2].strip()
        value = plain_number(expression)
        if right is not None and value is not None:
            # 50% is both 50 and 0.5, unless the other is a percentage too.
            shift = 2 * (expression.endswith("%") - self.expression.endswith("%"))
            return _same_number(right, value) or (shift != 0 and _same_number(right.scaleb(shift), value))
        if right is not None and (_SEQUENCE.fullmatch(expression) or _restates(expression, prompt)):
            return False
        return expression == self.expression or are_equivalent(self.expression, expression)

    def _has_words(self, completion: str, search: Search) -> bool:
        place = find_words(completion, search)
        if place is None:
            return False
        words, right = as_words(place.text), self.words
        if re.fullmatch(r"\(?[a-z]\)?", right):
            right = right.strip("()")
            words = choice[1] if search != "whole" and (choice := _CHOICE.fullmatch(words)) else words.strip("()")
        return words == right or (place.in_sentence and words.replace("*", "").startswith(f"{right}. "))

    def _has_unit(self, words: str, search: Search) -> bool:
        """A unit may be left out, but not changed."""
        said = "" if words.startswith((".", "\n", "*", "!", "<")) and search != "whole" else as_words(words)
        if search == "whole":
            return said in ("", self.unit)
        return not said or _SPELLING.sub("", said).startswith(_SPELLING.sub("", self.unit).removesuffix("s"))


def _places(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)


def _same_number(first: Decimal, second: Decimal) -> bool:
    """Exactly, unless one has no end, like 1/3 or like 0.1 + 0.2 in floating point."""
    short, long = sorted((first, second), key=_places)
    if not short or _places(long) <= MOST_PLACES:
        return short == long
    error = abs(Fraction(short) - Fraction(long))
    is_rounded = _places(short) >= FEWEST_PLACES and error <= Fraction(1, 2 * 10 ** _places(short))
    return is_rounded or error <= abs(Fraction(long)) / 10**MOST_PLACES


def _restates(expression: str, prompt: str) -> bool:
    """Asked for 37 + 48, a model must not earn the reward by answering 48 + 37."""
    return bool(_ARITHMETIC.fullmatch(expression)) and {*_NUMERALS.findall(expression)} <= {*_NUMERALS.findall(prompt)}
