"""What every reader returns, and the limits on one record."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from alignrl import UserError

Prompt = str | list[dict[str, Any]]
"""Plain text, or messages with a `role` and a `content`."""
Row = dict[str, Any]
"""`prompt`, whichever of `completion`, `chosen` and `rejected` the data has, and its other columns."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 50
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep, which is the limit"


class Conversation(Row):
    """A row that was given as one whole conversation, so the replies in its prompt are examples too."""


class BadRecord(Exception):
    """What is wrong with one record. Whoever catches it knows where that record is."""


@dataclass
class Records:
    """A source's items as they were stored, and where each one is."""

    name: str
    items: Iterable[tuple[int, Any]]
    """Each with its number. A file is read as they are taken."""
    unit: str = "row"
    """What those numbers count."""
    notes: list[str] = field(default_factory=list)
    """What the reader decided that the user may want to know."""
    padded: bool = False
    """Whether objects hold nulls for the keys that they lack, as Arrow's do."""
    checked: bool = False
    """Whether the reader has already held the items to the limits below."""
    large: bool = False
    """Whether the rows should be packed."""


def line_error(name: str, line: int, cause: str) -> UserError:
    return UserError(f"{name}, line {line}: {cause}.")


def check_limits(value: Any, room: int = MAX_ROW_CHARACTERS, depth: int = 0) -> int:
    """Refuse a record that is too long, too deep or not encodable. Returns the room that it leaves."""
    if isinstance(value, str):
        room -= len(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadRecord(f"the text holds {value[error.start]!r}, which is half of a character") from None
    elif isinstance(value, dict | list | tuple):
        if depth == MAX_NESTING:
            raise BadRecord(TOO_DEEP)
        room -= len(value)
        for item in value.values() if isinstance(value, dict) else value:
            room = room - len(item) if type(item) is str and item.isascii() else check_limits(item, room, depth + 1)
    if room < 0:
        raise BadRecord(TOO_LONG)
    return room
