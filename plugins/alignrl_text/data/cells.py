"""One cell of a record: whether it is empty, and the structure that it holds."""

import ast
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from alignrl_text.data.records import check_limits


def folded(name: Hashable) -> str:
    return str(name).strip().lower()


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str | list | tuple | dict) and not value)


def looks_structured(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def decoded(value: Any) -> Any:
    """The list or dict that a table stores as JSON, or as pandas prints it. Any other value stays as it is."""
    if looks_structured(value):
        for parse in (from_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                structure = parse(value.strip())
                check_limits(structure)
                return structure
    return value


def without_arrays(value: Any) -> Any:
    """pandas holds each of Arrow's lists as a numpy array."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return [without_arrays(item) for item in value] if isinstance(value, list) else value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, filled with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def locate(name: str, keys: Sequence[Hashable]) -> tuple[Hashable, list[str]] | None:
    """The key that a column's name means, and the steps into its cell if the name is a dotted path."""
    by_name = {folded(key): key for key in keys} | {str(key): key for key in keys}
    steps = name.split(".")
    for end in range(len(steps), 0, -1):
        start = ".".join(steps[:end])
        for spelling in (start, folded(start)):
            if spelling in by_name:
                return by_name[spelling], steps[end:]
    return None


def follow(value: Any, steps: Sequence[str]) -> Any:
    """What the keys and list positions lead to, or None."""
    for step in steps:
        value = decoded(without_arrays(value))
        if isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value
