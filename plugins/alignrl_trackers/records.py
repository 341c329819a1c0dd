"""A run's metrics, validations and summary, in the one form that trackers take."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

TRAINING, VALIDATION, EVALUATION = "", "validation/", "evaluation/"
COUNTERS = [f"{prefix}iteration" for prefix in (TRAINING, VALIDATION, EVALUATION)]


class Record(NamedTuple):
    """The numbers of one iteration, one validation or one summary."""

    counter: str
    """The name in `values` that holds the iteration: `iteration`, `validation/iteration` or `evaluation/iteration`."""
    iteration: int
    values: dict[str, float]
    time: float
    """In seconds since 1970."""


def record(prefix: str, line: Mapping[str, Any]) -> Record:
    values = {prefix + name: value for name, value in flattened(line, "/") if isinstance(value, int | float)}
    return Record(f"{prefix}iteration", line["iteration"], values, time.time())


def flattened(table: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    """The values of nested tables, by their joined keys."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{name}{separator}{inner}", leaf) for inner, leaf in flattened(value, separator))
        else:
            yield name, value
