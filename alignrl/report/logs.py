"""A run's logs, cut down to what a page can show."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from alignrl.report.comparison import is_number
from alignrl.system.errors import UserError

Floats = NDArray[np.float64]
MAX_POINTS = 400
MAX_PARSED_LINES = 20_000
SAMPLE_BYTES = 1 << 19


def _parsed(path: Path, lines: list[bytes]) -> list[dict[str, Any]]:
    try:
        return [from_json(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


@dataclass
class History:
    """A log of metrics as columns, NaN where a line has no number. Past `MAX_PARSED_LINES`, evenly spaced lines."""

    iterations: int
    columns: dict[str, Floats]

    @classmethod
    def read(cls, path: Path) -> History:
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        kept = np.linspace(0, len(lines) - 1, min(len(lines), MAX_PARSED_LINES)).round().astype(int)
        rows = _parsed(path, [lines[at] for at in kept.tolist()])
        columns = {}
        for name in {name: None for keys in dict.fromkeys(map(tuple, rows)) for name in keys}:
            values = [row.get(name) for row in rows]
            if not set(map(type, values)) <= {float, int}:
                values = [value if is_number(value) else None for value in values]
            if np.isfinite(column := np.array(values, float)).any():
                columns[name] = column
        return cls(len(lines), columns)

    @property
    def seconds(self) -> float:
        return float(np.nanmean(self.columns["seconds"])) * self.iterations if "seconds" in self.columns else 0.0

    def by_iteration(self, name: str) -> dict[float, float]:
        return dict(zip(self.columns["iteration"], self.columns[name], strict=True)) if name in self.columns else {}

    def last_tenth(self) -> dict[str, float]:
        """Each column's mean at the end. That of a standard error is an upper bound on the error of the mean."""
        ends = {name: column[-math.ceil(len(column) / 10) :] for name, column in self.columns.items()}
        return {name: float(np.nanmean(end)) for name, end in ends.items() if np.isfinite(end).any()}

    def averaged(self, name: str, window: int, points: int) -> Floats:
        """A column's mean in each of `points` windows of iterations, and NaN in a window that has none."""
        if name not in self.columns:
            return np.full(points, np.nan)
        known = np.isfinite(self.columns[name])
        windows = ((self.columns["iteration"][known].astype(int) - 1) // window).clip(0, points - 1)
        with np.errstate(invalid="ignore"):
            means = np.bincount(windows, self.columns[name][known], points) / np.bincount(windows, minlength=points)
        return np.asarray(means, float)


def first_and_last_samples(folder: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The lines of `samples.jsonl` for its first iteration and its last, read from the file's two ends."""
    path = folder / "samples.jsonl"
    if not path.exists():
        return [], []
    with path.open("rb") as file:
        head = _parsed(path, file.read(SAMPLE_BYTES).split(b"\n")[:-1])
        start = file.seek(max(0, path.stat().st_size - SAMPLE_BYTES))
        tail = _parsed(path, file.read().split(b"\n")[bool(start) : -1])
    first = [sample for sample in head if sample["iteration"] == head[0]["iteration"]]
    last = [sample for sample in tail if sample["iteration"] == tail[-1]["iteration"]]
    return first, [] if last == first else last
