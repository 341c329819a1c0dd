"""CSV and TSV: finding the header and the separator, and never letting a stray quote merge rows."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from alignrl import UserError
from alignrl_text.data.cells import folded
from alignrl_text.data.columns import Columns
from alignrl_text.data.records import MAX_ROW_CHARACTERS, TOO_LONG, Records, line_error

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 10


@dataclass
class Header:
    names: list[str]
    separator: str
    end: int
    """How many of the file's lines come before the rows."""
    spaced: bool = False
    """Whether a space follows each separator."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def each_is_a_row(self, lines: Iterable[str]) -> bool:
        return all(line.count(self.separator) == len(self.names) - 1 for line in lines if line.strip())


def _is_numbered(columns: Columns) -> bool:
    """Columns given by number mean that the file has no header."""
    return bool(columns.named) and all(name.isdecimal() for name in columns.named.values())


def read_table(name: str, lines: Iterable[str], columns: Columns, usual_separator: str) -> Records:
    """`lines` is read more than once."""
    separators = usual_separator + SEPARATORS.replace(usual_separator, "")
    filled = ((number, line) for number, line in enumerate(islice(lines, 1000), 1) if line.strip(SEPARATORS + ' "'))
    top = dict(islice(filled, MAX_TITLE_LINES + 1))
    if not top:
        return Records(name, [])
    notes: list[str] = []
    if _is_numbered(columns):
        first = top[min(top)]
        separator = next((each for each in separators if len(_cells(first, each)) > 1), usual_separator)
        header = Header([str(at + 1) for at in range(len(_cells(first, separator)))], separator, 0)
    else:
        header = _find_header(name, top, separators, columns)
        notes += _titles(name, {number: line for number, line in top.items() if number < header.end}, header)
    for column in header.names:
        if column and header.names.count(column) > 1:
            raise line_error(name, header.end, f"two columns are called '{column}'")
    return Records(name, _items(name, _rows(name, lines, header, notes), header, columns), "line", notes)


def _items(
    name: str, rows: Iterable[tuple[int, list[str]]], header: Header, columns: Columns
) -> Iterator[tuple[int, dict[str, str | None]]]:
    needed = [column for column in header.names if columns.knows(column)]
    last = max(at for at, column in enumerate(header.names) if column) + 1
    for start, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < last or any(map(str.strip, cells[len(header.names) :])):
            advice = f"Put quotes round a cell that holds {header.separator!r} or a line break"
            raise line_error(name, start, f"the row has {len(cells)} cells and the table has {last} columns. {advice}")
        if last > 1 and folded(cells[0]) == header.names[0] and [*map(folded, cells)] == header.names and header.end:
            raise line_error(name, start, "the header is repeated here. Delete the line")
        item: dict[str, str | None] = dict(zip(header.names, cells, strict=False))
        if "" in item:
            del item[""]
            unnamed = zip(header.names, cells, strict=False)
            item |= {str(at + 1): cell for at, (column, cell) in enumerate(unnamed) if cell and not column}
        for column in needed:
            item[column] = item[column] or None
        yield start, item


def _cells(line: str, separator: str) -> list[str]:
    if separator == "\t":
        return [cell.strip('"') for cell in line.split("\t")]
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))


def _find_header(name: str, top: dict[int, str], separators: str, columns: Columns) -> Header:
    """The first line that names a known column. A lone name gives way to a wider header, since it may be a title."""
    found = []
    for number, line in top.items():
        readings = [Header([*map(folded, _cells(line, each))], each, number) for each in separators]
        best = max(readings, key=lambda header: sum(map(columns.knows, set(header.names))))
        if any(map(columns.knows, best.names)):
            best.spaced = f"{best.separator} " in line
            found.append(best)
    if not found:
        raise line_error(
            name,
            min(top),
            f"no header names a prompt. The line is {top[min(top)]!r:.200}. Name the prompt's column, as in "
            "task.columns.prompt=NAME, or if there is no header give its number, as in task.columns.prompt=1",
        )
    return next((header for header in found if header.width > 1), found[0])


def _titles(name: str, above: dict[int, str], header: Header) -> list[str]:
    for number, line in above.items():
        filled = sum(bool(cell.strip()) for cell in _cells(line, header.separator))
        if filled >= header.width > 1 and not line.startswith("#"):
            cause = f"this could be a title or a row, above the header on line {header.end}. Delete it or move it down"
            raise line_error(name, number, cause)
    return [f"{name}, line {number}: skipped above the header: {line!r:.80}" for number, line in above.items()]


def _rows(name: str, lines: Iterable[str], header: Header, notes: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells."""

    def body() -> Iterator[str]:
        return islice(lines, header.end, None)

    joined: list[tuple[int, int]] = []
    could_be_plain = header.separator == "\t" and header.each_is_a_row(body())
    if could_be_plain and not _quotes_balance(name, body(), header):
        # Plain TSV has no quoting, so its quotes are part of the text.
        yield from enumerate((line.split("\t") for line in body()), header.end + 1)
        return
    yield from _quoted_rows(name, body(), header, joined)
    if joined:
        first, last = joined[0]
        cause = f"quotes join lines {first} to {last} into one row, though each could be a row by itself"
        if could_be_plain and header.width > 1:
            raise line_error(name, first, f"{cause}. Remove the quotes, or save the file as CSV or JSONL")
        notes.append(f"{name}: {cause}. Rows joined like this: {len(joined)}.")


def _quotes_balance(name: str, body: Iterable[str], header: Header) -> bool:
    try:
        deque(_quoted_rows(name, body, header, []), maxlen=0)
    except UserError:
        return False
    return True


def _quoted_rows(
    name: str, body: Iterable[str], header: Header, joined: list[tuple[int, int]]
) -> Iterator[tuple[int, list[str]]]:
    """Adds to `joined` the first and last line of each row whose lines could each be a row."""
    taken: list[str] = []

    def remembered(line: str) -> str:
        taken.append(line)
        return line + "\n"

    reader = csv.reader(map(remembered, body), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    start = header.end + 1
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        for cells in reader:
            if len(taken) > 1 and header.each_is_a_row(taken):
                joined.append((start, start + len(taken) - 1))
            yield start, cells
            start += len(taken)
            taken.clear()
    except csv.Error as error:
        cause = 'a quote opens a cell and does not close it at its end. Write a quote inside a quoted cell as ""'
        raise line_error(name, start, TOO_LONG if "limit" in str(error) else cause) from None
    finally:
        csv.field_size_limit(usual_limit)
