"""The combinations of a sweep: reading them, checking them and naming them."""

import itertools
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from alignrl.config.raw import PYTHON_OBJECT, RawConfig, merge_table, normalise, parse_overrides, shown, writable
from alignrl.config.resolve import Config, configure
from alignrl.report.groups import flattened
from alignrl.system.errors import UserError
from alignrl.system.redaction import SECRET

Source = str | Path | Mapping[str, Any] | None
MAX_RUNS = 10_000
MAX_VALUE_LENGTH = 40
MAX_NAME_LENGTH = 120
_TOKEN = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)
"""A quoted string or one character. An apostrophe within a word opens no string."""


def split_values(text: str) -> list[str]:
    """Text that parses as TOML is one value. Any other is split at the commas outside brackets and quotes."""
    try:
        tomllib.loads(f"value = {text}")
    except ValueError, RecursionError:
        pass
    else:
        return [text]
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in "([{") - (token in ")]}"))
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces] if len(pieces) > 1 else pieces


def parse_grid(arguments: Iterable[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """The values of the `key=a,b` arguments that have several, and the other arguments as they came."""
    grid: dict[str, list[Any]] = {}
    fixed: list[str] = []
    for argument in arguments:
        key, _, text = argument.partition("=")
        pieces = split_values(text) if key else [text]
        if key in grid or (len(pieces) > 1 and any(other.partition("=")[0] == key for other in fixed)):
            raise UserError(f"{key} is given twice. List all its values once, as in {key}=a,b.")
        if len(pieces) == 1:
            fixed.append(argument)
        elif all(pieces):
            grid[key] = [parse_overrides([f"one={piece}"])["one"] for piece in pieces]
        else:
            raise UserError(f"{key} has an empty value beside a comma. Leave no space after a comma.")
    return grid, fixed


@dataclass
class Job:
    """One combination."""

    name: str
    """Of its folder."""
    source: Source
    overrides: RawConfig
    options: dict[str, str]
    """Every resolved option as text, without secrets. Two jobs with the same options are the same run."""


def jobs_of(
    source: Source, grid: Mapping[str, Iterable[Any]], overrides: RawConfig, plugins: Sequence[Any]
) -> list[tuple[Job, Config]]:
    """Every distinct combination, with the last key changing fastest. Raises `UserError` for the first bad one."""
    axes = [[(key, at, value) for at, value in enumerate(_values(key, values), 1)] for key, values in grid.items()]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} combinations, and the most is {MAX_RUNS:,}. Split it up.")
    found: dict[str, tuple[Job, Config]] = {}
    for combination in itertools.product(*axes):
        tables, texts, unsaved = normalise(overrides), {}, {}
        for key, position, value in combination:
            tables = merge_table(tables, normalise(_nested(key, value)))
            texts[key], is_saved = _text(key, position, value)
            if not is_saved:
                unsaved[key] = texts[key]
        try:
            config = configure(source, plugins=plugins, **tables)
        except UserError as error:
            where = " ".join(f"{key}={text:.80}" for key, text in texts.items())
            raise UserError(f"With {where}: {error}" if where else str(error)) from None
        job = Job(_folder_name(texts), source, tables, flattened(shown(config.tables())) | unsaved)
        found.setdefault(repr(job.options), (job, config))
    names = Counter[str]()
    for job, _ in found.values():  # some disks ignore case
        names[key := job.name.casefold()] += 1
        job.name += f"-{names[key]}" * (names[key] > 1)
    return list(found.values())


def _values(key: str, given: Any) -> list[Any]:
    if key in ("plugins", "out", "quiet", "jobs"):
        raise UserError(f"A sweep cannot vary {key}.")
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(f"The grid needs a list of values for {key}. Give an option with one value as a keyword.")
    if not (values := list(given.tolist() if hasattr(given, "tolist") else given)):  # numpy's numbers as Python's
        raise UserError(f"The grid has no values for {key}.")
    return values


def _nested(key: str, value: Any) -> Any:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _text(key: str, position: int, value: Any) -> tuple[str, bool]:
    """A value in words, and whether a config file can hold it. One that it cannot is known by its position."""
    name = key.rpartition(".")[2]
    text = ",".join(flattened(shown(writable(value, name), name)).values())
    if SECRET in text:
        return f"secret-{position}", False
    if PYTHON_OBJECT in text:
        return f"{getattr(value, '__name__', type(value).__name__)}-{position}", False
    return text, True


def _folder_name(texts: Mapping[str, str]) -> str:
    """Safe on every system and in a shell. A hash stands for what had to be left out."""

    def safe(text: str, limit: int, unsafe: str) -> str:
        cleaned = re.sub(unsafe, "-", text)
        if cleaned == text and len(text) <= limit and not text.endswith("."):
            return text
        return f"{cleaned[9 - limit :].strip('-.')}-{xxhash.xxh32_hexdigest(text.encode(errors='replace'))}".lstrip("-")

    parts = [f"{key}={safe(text, MAX_VALUE_LENGTH, r'[^A-Za-z0-9._+-]+')}" for key, text in texts.items()]
    return safe("_".join(parts), MAX_NAME_LENGTH, r"[^A-Za-z0-9._+=-]+") or "run"
