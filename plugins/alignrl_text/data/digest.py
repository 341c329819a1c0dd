"""A fingerprint of a run's rows."""

import json
from collections.abc import Sequence

import xxhash

from alignrl_text.data import Row


def rows_digest(rows: Sequence[Row]) -> str:
    def fallback(value: object) -> object:
        # An arbitrary object's repr holds its address, which differs on every run.
        stable = type(value).__repr__ is not object.__repr__ and not callable(value)
        return (
            sorted(map(repr, value))
            if isinstance(value, set | frozenset)
            else repr(value)
            if stable
            else type(value).__name__
        )

    # Saved runs have the digest of JSON lists of 10,000 rows. Long rows would fill the memory, so they go in pieces.
    hasher = xxhash.xxh3_128()
    for start in range(0, len(rows), 10_000):
        for at in range(start, min(start + 10_000, len(rows)), 100):
            text = json.dumps(rows[at : at + 100], default=fallback, skipkeys=True)
            hasher.update((("[" if at == start else ", ") + text[1:-1]).encode())
        hasher.update(b"]\0")
    return hasher.hexdigest()
