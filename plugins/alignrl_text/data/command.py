"""`alignrl data`: a look at the rows before training on them."""

import json
import sys
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any

import typer

from alignrl import UserError, one_line, printable
from alignrl_text.data import Prompt, Row, is_undesirable, read_rows
from alignrl_text.data.columns import ROW_KEYS

SHOWN_CHARACTERS = 400


def data(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A data file, a dataset's folder or a hub id.")],
    columns: Annotated[
        list[str] | None,
        typer.Argument(metavar="task.columns.PART=NAME", help="Which column plays which part.", show_default=False),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as a line of JSON.")] = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows the preview shows.")] = 3,
) -> None:
    """Preview the rows that a data file gives."""
    rows = read_rows(
        source, _columns(columns or []), key="The data", say=lambda note: print(printable(note), file=sys.stderr)
    )
    sys.stdout.writelines(line + "\n" for line in (map(_as_json, rows) if as_json else _preview(rows, show)))


def _columns(arguments: list[str]) -> dict[str, str]:
    columns = {}
    for argument in arguments:
        part, equals, name = argument.removeprefix("task.").removeprefix("columns.").partition("=")
        if not equals or part == "columns":
            raise UserError(f"'{argument}' should have the form task.columns.prompt=question.")
        columns[part] = name.strip("\"'")
    return columns


def _as_json(row: Row) -> str:
    try:
        return json.dumps(row, default=str, allow_nan=False)
    except ValueError:  # strict JSON has no NaN
        return json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda name: None))


def _preview(rows: Sequence[Row], show: int) -> Iterator[str]:
    yield f"{len(rows):,} {'row' if len(rows) == 1 else 'rows'}"
    lengths = {part: Counter[int]() for part in ROW_KEYS}
    chats, names = Counter[str](), dict[str, None]()
    prompts, ties, undesirable = array("q"), 0, 0
    for row in rows:
        for name, value in row.items():
            names[name] = None
            if name in lengths:
                lengths[name][len(words := _words(value))] += 1
                if not isinstance(value, str):
                    chats[name] += 1
                if name == "prompt" and value:
                    prompts.append(hash(words))
        ties += "chosen" in row and row["chosen"] == row["rejected"]
        undesirable += is_undesirable(row)
    for part, seen in lengths.items():
        if seen:
            facts = {"missing": len(rows) - seen.total(), "empty": seen[0], "as messages": chats[part]}
            extra = "".join(f"; {count:,} {fact}" for fact, count in facts.items() if count)
            yield f"  {part:<10}  {min(seen):,} to {max(seen):,} characters, median {_median(seen):,}{extra}"
    if repeats := _repeats(prompts):
        yield f"  {repeats:,} of the rows repeat an earlier prompt"
    if ties:
        yield f"  {ties:,} of the pairs have the same chosen and rejected"
    if undesirable:
        yield f"  {undesirable:,} of the replies are labelled as bad"
    if others := [name for name in names if name not in ROW_KEYS]:
        yield one_line(f"  other columns, which rewards get: {', '.join(others)}")
    for number, row in enumerate(rows[:show], 1):
        yield f"\nrow {number}"
        width = max(10, *map(len, row))
        for name, value in row.items():
            is_chat = name in ROW_KEYS and not isinstance(value, str)
            lines = [*map(_turn, value)] if is_chat else [_short(value)]
            yield from (one_line(f"  {'' if at else name:<{width}}  {line}") for at, line in enumerate(lines))


def _median(counts: Counter[int]) -> int:
    values = sorted(counts)
    return values[bisect_left([*accumulate(map(counts.__getitem__, values))], counts.total() / 2)]


def _repeats(hashes: array[int]) -> int:
    """Sorted in place, since a set of a large file's prompts would be larger than the file."""
    import numpy as np

    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    return int((ordered[1:] == ordered[:-1]).sum())


def _turn(turn: dict[str, Any]) -> str:
    others = "".join(f" {key}={_short(value)}" for key, value in turn.items() if key not in ("role", "content"))
    return f"{turn['role']}: {_short(turn['content'])}{others}"


def _words(text: Prompt) -> str:
    return text if isinstance(text, str) else "".join(turn["content"] for turn in text)


def _short(value: Any) -> str:
    text, half = repr(value), SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
