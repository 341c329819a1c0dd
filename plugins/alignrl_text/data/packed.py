"""Rows that take about as much memory as their file. As dicts, short ones would take six times that."""

import marshal
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any

from alignrl_text.data.records import Conversation, Row


@dataclass(eq=False, repr=False)
class LazySequence[T](Sequence[T]):
    """Each access makes its item anew, so editing an item changes nothing. A slice is a list."""

    make: Callable[[Any], T]
    sources: Sequence[Any]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[T]:
        return map(self.make, self.sources)

    def __getitem__(self, index: Any) -> Any:
        found = self.sources[index]
        return list(map(self.make, found)) if isinstance(index, slice) else self.make(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other, strict=True))


def packed(rows: Iterable[Row]) -> Sequence[Row]:
    """For rows of Python's own types."""
    data, bounds = bytearray(), array("q", [0])
    for row in rows:
        data += marshal.dumps([dict(row)] if isinstance(row, Conversation) else row)
        bounds.append(len(data))
    view = memoryview(data)

    def unpack(index: int) -> Row:
        row = marshal.loads(view[bounds[index] :])  # it stops at the row's end
        return Conversation(row[0]) if type(row) is list else row

    return LazySequence(unpack, range(len(bounds) - 1))


def mapped[T](function: Callable[[Any], T], items: Sequence[Any]) -> Sequence[T]:
    """The function's value for each item. Packed rows stay packed."""
    return LazySequence(function, items) if isinstance(items, LazySequence) else list(map(function, items))


def selected[T](items: Sequence[T], indices: Any) -> Sequence[T]:
    """The items at a list or an array of indices. Packed rows stay packed."""
    if isinstance(items, LazySequence):
        return LazySequence(items.__getitem__, indices)
    return [items[index] for index in indices]
