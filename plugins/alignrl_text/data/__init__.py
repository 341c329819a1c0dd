"""The user's data, in whatever form they have it, as rows with `prompt`, `completion`, `chosen` and `rejected`."""

from collections.abc import Callable, Mapping
from typing import Any

from alignrl import UserError
from alignrl_text.data.columns import checked
from alignrl_text.data.conversations import as_messages
from alignrl_text.data.records import Conversation, Prompt, Row
from alignrl_text.data.shapes import to_rows
from alignrl_text.data.sources import read_source

__all__ = ["Conversation", "Prompt", "Row", "as_messages", "read_rows"]


def read_rows(
    source: Any,
    columns: Mapping[str, str] = {},
    *,
    key: str = "task.data",
    say: Callable[[str], None] = lambda text: None,
) -> list[Row]:
    """Read a file, a dataset's folder, a hub id or a Python object. Each record gives one row, or an error.

    `columns` is the `task.columns` option, and `key` names the source's option in messages. `say` is told of
    what the reader had to decide, such as a title that it skipped.
    """
    columns = checked(columns)
    records = read_source(source, columns, key)
    rows = to_rows(records, columns)
    if not rows:
        raise UserError(f"{key} has no rows." if records.name == key else f"{key}: {records.name} has no rows.")
    for note in records.notes:
        say(note)
    return rows
