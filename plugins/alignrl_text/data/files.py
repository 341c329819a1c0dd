"""Reading a file, by its extension."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from alignrl import UserError
from alignrl_text.data.columns import Columns
from alignrl_text.data.conversations import is_message
from alignrl_text.data.delimited import read_table
from alignrl_text.data.dialects import is_exchange
from alignrl_text.data.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRecord,
    Records,
    check_limits,
    line_error,
)

LARGE_FILE_BYTES = 16 * 2**20
USUAL_COMPRESSION = 4
JSON = (".jsonl", ".ndjson", ".json")
EXTENSIONS = (*JSON, ".csv", ".tsv", ".txt", ".parquet")


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, columns: Columns) -> Records:
    name, kind = str(path), extension(path)
    if kind not in EXTENSIONS:
        raise UserError(f"{name}: the extension must say what the file is. Use one of: {', '.join(EXTENSIONS)}.")
    if kind == ".parquet":
        return _read_parquet(path)
    lines = Lines(path)
    if kind in JSON:
        records = _read_json(name, lines, columns)
    elif kind != ".txt" or columns.named:
        records = read_table(name, lines, columns, "," if kind == ".csv" else "\t")
    else:
        records = _read_prompts(name, lines)
    records.large = path.stat().st_size * (USUAL_COMPRESSION if lines.compressed else 1) > LARGE_FILE_BYTES
    return records


class Lines(Iterable[str]):
    """A text file's lines, less their ends. Each pass reads the file again, so that it is never all in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.compressed = path, path.suffix.lower() == ".gz"

    def __iter__(self) -> Iterator[str]:
        done = 0
        try:
            with gzip.open(self.path) if self.compressed else self.path.open("rb") as file:
                for line in io.TextIOWrapper(file, json.detect_encoding(file.peek(4))):
                    done += 1
                    yield line.removesuffix("\n")
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}.") from None
        except UnicodeDecodeError as error:
            number = done + error.object.count(b"\n", 0, error.start) + 1
            raise line_error(str(self.path), number, "this is not UTF-8 text. Save the file as UTF-8") from None

    def filled(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self, 1) if line and not line.isspace())


def _read_prompts(name: str, lines: Lines) -> Records:
    def prompts() -> Iterator[tuple[int, str]]:
        return ((number, line.rstrip(" \t")) for number, line in lines.filled())

    records = Records(name, prompts(), "line")
    if len(list(islice(prompts(), 2))) > 1 and all("\t" in prompt for _, prompt in prompts()):
        advice = "If it is a table, pick the prompt's column, as in task.columns.prompt=1."
        records.notes.append(f"{name}: each whole line is a prompt, though all have a tab. {advice}")
    return records


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return Records(str(path), enumerate(file.read().to_pylist(), 1), padded=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _read_json(name: str, lines: Lines, columns: Columns) -> Records:
    """One document or a value a line, whichever the file holds: each is often saved under the other's extension."""
    top = [line for _, line in islice(lines.filled(), 2)]
    if len(top) == 1 or (top and not _is_json(top[0])):
        try:
            return Records(name, enumerate(unwrapped(from_json("\n".join(lines)), columns), 1))
        except ValueError as error:
            first = top[0].strip()
            if first in ("[", "{") or (first.startswith("[") and "trailing characters" not in str(error)):
                raise _json_error(name, error) from None
    return Records(name, _json_lines(name, lines), "line", checked=True)


def _is_json(line: str) -> bool:
    with suppress(ValueError):
        from_json(line)
        return True
    return False


def _json_lines(name: str, lines: Lines) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        if len(line) > MAX_ROW_CHARACTERS:
            raise line_error(name, number, TOO_LONG)
        try:
            # Files that were joined end to end keep their byte-order marks.
            item = from_json(line.removeprefix("\ufeff"), cache_strings="keys")
            if len(line) > MAX_NESTING and line.count("[") + line.count("{") > MAX_NESTING:
                check_limits(item)
        except ValueError as error:
            raise _json_error(name, error, number) from None
        except BadRecord as cause:
            raise line_error(name, number, str(cause)) from None
        yield number, item


def _json_error(name: str, error: ValueError, line: int | None = None) -> UserError:
    found = re.fullmatch(r"(.*) at line (\d+) column (\d+)", str(error))
    cause, at, column = found.groups() if found else (str(error), 1, 1)
    cause = TOO_DEEP if "recursion" in cause else f"this is not valid JSON: {cause} at column {column}"
    return line_error(name, line or int(at), cause)


def unwrapped(document: Any, columns: Columns) -> list[Any]:
    """The records in a list, in an object of columns, in an object that wraps one list, or in a lone record."""
    if not isinstance(document, Mapping):
        is_list = isinstance(document, list) and not (document and all(map(_is_turn, document)))
        return list(document) if is_list else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list | tuple)}
    named = [value for key, value in document.items() if columns.knows(key)]
    if not named:
        return list(*lists.values()) if len(lists) == 1 else [document]
    if len(lists) < len(document) or any(value and (_is_turn(value[0]) or is_exchange(value[0])) for value in named):
        return [document]
    if len(lengths := set(map(len, lists.values()))) > 1:
        raise UserError(f"The columns {', '.join(map(str, lists))} have different lengths: {sorted(lengths)}.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _is_turn(value: Any) -> bool:
    """A record may have a column called `role` or `from` without being a message."""
    return is_message(value) and ("content" in value or "value" in value)
