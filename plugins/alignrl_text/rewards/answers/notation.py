"""How an answer is written: as words, as a plain number, or as an expression that words may follow."""

import re
from decimal import Decimal

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# After a word or a bracket, as in 10-3, the dash is not a sign.
NUMBER = re.compile(rf"((?<![\w)])-)?({_DIGITS})([eE][-+]?\d{{1,4}}(?!\d))?(?:/(\d+)(?![.,]?\d))?")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_SUFFIX = re.compile(r" ?(?:%|°[CF]?|\^\\circ|\^\{\\circ\}|\\degree)$")
_DECORATION = " \t\r\n*_`\"'"

_SCALES = {"hundred": "e2", "thousand": "e3", "million": "e6", "billion": "e9", "trillion": "e12", "percent": "%"}
_SCALE = re.compile(rf"(?<=\d) ?(?:\\text\{{ ?)?({'|'.join(_SCALES)})\b(?:(?<=[^}}])\}})?")
_UNSEEN = re.compile(r"\\?[$€£]|(?<!\\)\\[()\[\]]|\\! ?|(?<=\d)\\,(?=\d{3})|\\displaystyle|^\s*(?:\\approx|≈)")
_KEYBOARD = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")
_MINUS = re.compile(r"(?:(?<![\w)])[–‑]|\b(?:[Nn]egative|[Mm]inus) )(?=\d)")
_RANGE = re.compile(r"(?<=\d) to (?=\d)(?!\d+ ?(?:d\.?p|dec|s\.?f|sig))")
_ORDINAL = re.compile(r"\^\{?\\(?:text|mathrm)\{(st|nd|rd|th)\}\}?")
_SPACE = re.compile(r"(?:(?<!\\)\\[,;: ]|\\q?quad|[^\S\n])+")
_STYLE = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{"
_STYLED = re.compile(rf"{_STYLE}([^{{}}]*)\}}")
_LISTING = re.compile(rf",? ?(?:{_STYLE} ?(?:and|or) ?\}} ?|(?<= )(?:and|or) (?=[-(]?\d|\\|[a-z] ?[=<>]))")

FUNCTIONS = r"sqrt|pi|exp|ln|log|(?:arc)?(?:sin|cos|tan)|cot|sec|csc"
# Other short runs of letters, such as those of 2abc, are products of variables.
_WORD = rf"(?<![\\a-z])(?<![a-z_]\{{)(?!(?:{FUNCTIONS}) ?[(\d])(?=[a-z]*[aeiou])(?:[a-z]{{4}}|(?<![\d}}])[a-z]{{3}})"
_SHORT_UNITS = r"[cmk]m|[km]g|ml|ft|in|oz|sq|hrs?|lbs?|mph|st|nd|rd|th|[ap]\.?m|m[²³]|m/s"
_PROSE = re.compile(
    "|".join(
        [
            rf"(?:\b[ai] )?{_WORD}",
            rf"{_STYLE}(?![die]\}})",
            rf"(?:(?<=\d)|(?<=\d ))(?:{_SHORT_UNITS})(?![a-z])",
            r"(?<=\d )[mgshl](?![^ ./^,])(?! [-+=])",  # a unit of one letter
            r"[.?](?![^\s*])|\n|\*\*(?![\w(])|</?[|a-z_][^<>\s]*>",  # the end of a sentence or of its markup
            r"[^\x20-\x7e°±²³¹¼-¾×÷·\u0391-\u03c9\u2070-\u2079\u2200-\u22ff]|[\"`#]",  # no sign of mathematics
        ]
    ),
    re.IGNORECASE,
)
_ASIDE = re.compile(r"!(?!\S)|(?<=[\d%]) \(|(?<!\S)(?:is|of|to|in|so|as|on|at|by|it|if|or|we|he)\b", re.IGNORECASE)
_UNIT = re.compile(r"(?:\^\{?[23]\}?|\D)*")


def cleaned(text: str) -> str:
    """Less what only lays the text out, such as dollar signs and LaTeX's spaces."""
    text = text.replace("{,}", ",").replace("\\%", "%")
    text = _MINUS.sub("-", text if text.isascii() else text.translate(_KEYBOARD))
    text = _SPACE.sub(" ", _UNSEEN.sub("", _ORDINAL.sub(r"\1", text)))
    return _SCALE.sub(lambda scale: _SCALES[scale[1]], text).strip(_DECORATION)


def unstyled(text: str) -> str:
    text = _STYLED.sub(r"\1", _STYLED.sub(r"\1", cleaned(text)))
    return " ".join(text.strip(_DECORATION).removesuffix(".").strip(_DECORATION).split())


def as_words(text: str) -> str:
    return unstyled(text).casefold()


def plain_number(expression: str) -> Decimal | None:
    """The value of a whole number, a decimal or a fraction, less a sign for percent or degrees."""
    text = _SUFFIX.sub("", expression).removeprefix("+")
    if fraction := _FRACTION.fullmatch(text.removeprefix("-")):
        text = text.replace(fraction[0], f"{fraction[1]}/{fraction[2]}")
    number = NUMBER.fullmatch(text.replace(" ", "") if _SPACED_THOUSANDS.fullmatch(text) else text)
    if number is None:
        return None
    sign, digits, exponent, divisor = number.groups("")
    value = Decimal(sign + digits.replace(",", "") + exponent)
    if not divisor:
        return value
    return value / Decimal(divisor) if Decimal(divisor) else None


def split_expression(text: str, *, in_sentence: bool) -> tuple[str, str]:
    """The expression that a text starts with, which may be empty, and the words after it.

    Outside a sentence, as in a box, only a unit may follow. With more numbers after it, all is the expression.
    """
    text = _RANGE.sub(":", cleaned(text))
    for _ in range(2):
        if styled := _STYLED.match(text):
            text = (styled[1] + text[styled.end() :]).strip()
    text = _LISTING.sub(", ", text if in_sentence else text.replace("\n", " "))
    ends = [_PROSE.search(text), _ASIDE.search(text) if in_sentence else None]
    end = min((found.start() for found in ends if found), default=len(text))
    if end and not in_sentence and not _UNIT.fullmatch(text, end):
        return text, ""
    expression = text[:end].rstrip(" ,;:-+*/=(_'~")
    if not re.search(r"[(\[{]", expression):
        expression = expression.rstrip(")]}")
    return expression, text[end:]
