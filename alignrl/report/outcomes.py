"""How each setting ended, over its repeats, and how it differs from the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from alignrl.report.comparison import is_number
from alignrl.report.estimates import Estimate
from alignrl.report.groups import BEST, TRAINING, Group, Record, vocabulary_of
from alignrl.report.tables import Cell, aligned

MAX_COLUMNS = 5
TERMINAL_COLUMNS = 3
TOO_FEW = "too few seeds for an interval"


class Repeats(NamedTuple):
    """A metric of one run: the mean over its independent learners, of which most runs have one."""

    mean: float
    stderr: float
    learners: int


def _by_seed(group: Group, name: str) -> dict[str | None, Repeats]:
    found = {}
    for record in group.records:
        metrics = record.final
        if isinstance(mean := metrics.get(name), int | float):
            stderr = metrics.get(f"{name}_stderr")
            found[record.options.get("seed")] = Repeats(mean, stderr or 0.0, 1 if stderr is None else record.repeats)
    return found


def _pooled(repeats: Sequence[Repeats]) -> Estimate:
    return Estimate.pooled(*zip(*repeats, strict=True))


def _mean_cell(group: Group, name: str) -> Cell:
    """A summary holds null for a metric that is not finite. Leaving such a seed out flatters the mean, so say it."""
    found, reported = _by_seed(group, name), sum(name in record.final for record in group.records)
    if not found:
        return Cell("n/a" if reported else "")
    estimate = _pooled([*found.values()])
    cell = Cell.of(float(estimate.mean), estimate.interval)
    if len(found) < reported:
        return replace(cell, interval=f"{cell.interval} (n/a for {reported - len(found)} of {reported})".strip())
    return cell


def difference(group: Group, baseline: Group, name: str) -> tuple[Estimate, str] | None:
    """The group's mean minus the baseline's, and how they were compared."""
    own, other = _by_seed(group, name), _by_seed(baseline, name)
    if not own or not other:
        return None
    # Learners within a run have no partners, and say much more than a few seeds do.
    if (
        len(own) > 1
        and own.keys() == other.keys()
        and all(repeats.learners == 1 for repeats in [*own.values(), *other.values()])
    ):
        gains = [own[seed].mean - other[seed].mean for seed in own]
        return Estimate.pooled(gains), f"paired by {len(own)} seeds"
    return _pooled([*own.values()]).minus(_pooled([*other.values()])), "unpaired"


@dataclass
class Row:
    index: int
    """Of its group."""
    label: str
    about: str
    cells: list[Cell]


@dataclass
class Outcomes:
    names: list[str]
    means: list[Row]
    differences: list[Row]

    @classmethod
    def of(cls, groups: Sequence[Group], columns: int = MAX_COLUMNS) -> Outcomes:
        names = _chosen_metrics(groups)[:columns]
        means, differences = [], []
        for index, group in enumerate(groups):
            cells = [_mean_cell(group, name) for name in names]
            means.append(Row(index, group.label, _size([record for record in group.records if record.result]), cells))
            gains = [difference(group, groups[0], name) for name in names] if index else []
            if any(gains):
                method = next((gain[1] for gain in gains if gain and gain[0].interval), TOO_FEW)
                cells = [Cell.of(float(g[0].mean), g[0].interval, signed=True) if g else Cell() for g in gains]
                differences.append(Row(index, group.label, method, cells))
        return cls(names, means, differences)

    @property
    def has_intervals(self) -> bool:
        return any(cell.interval for row in self.means for cell in row.cells)

    @property
    def has_gaps(self) -> bool:
        return any("n/a" in str(cell) for row in self.means for cell in row.cells)

    @property
    def has_training(self) -> bool:
        return any(name.startswith(TRAINING) for name in self.names)

    @staticmethod
    def stage(name: str) -> str:
        """What a column was measured on."""
        if name.startswith(TRAINING):
            return "last tenth of the iterations"
        return "chosen by validation" if name.startswith(BEST) else "of the result"

    def lines(self) -> Iterator[str]:
        rows: list[list[object]] = [["", *self.names, ""], *([r.label, *r.cells, r.about] for r in self.means)]
        if self.differences:
            rows += [[""], ["Difference from the first:"], *([r.label, *r.cells, r.about] for r in self.differences)]
        yield from aligned(rows)
        yield ""
        if self.has_intervals:
            yield "Brackets hold 95% confidence intervals."
        if self.has_training:
            yield "A training metric is the mean over the last tenth of the iterations. The others evaluate the result."


def _size(records: Sequence[Record]) -> str:
    return Group({}, list(records)).size if records else "no result yet"


def _chosen_metrics(groups: Sequence[Group]) -> list[str]:
    """The leading metric, also of the best model and in training, and then the others that are not all equal."""
    records = [record for group in groups for record in group.records]
    vocabulary, finals = vocabulary_of(records), [record.final for record in records]
    numbers = {name: None for final in finals for name, value in final.items() if isinstance(value, float)}
    late = vocabulary.in_order(name.removeprefix(TRAINING) for name in numbers if name.startswith(TRAINING))
    evaluated = [
        name for name in numbers if not name.startswith((TRAINING, BEST)) and not name.endswith(("_stderr", "_std"))
    ]

    def says_something(name: str) -> bool:
        values = [final[name] for final in finals if is_number(final.get(name))]
        return name == "reward" or len(values) < 2 or bool(np.ptp(values))

    kept = [name for name in evaluated if says_something(name)]
    # A win rate is against the run's own start, and would be read as one against the other settings.
    names = vocabulary.in_order(name for name in kept if name != "win_rate")
    # A best model that was measured on data of its own, beside the last one, cannot be set against other runs.
    bests = [record.best for record in records if record.best]
    best = [BEST + name for name in names[:1] if bests and not any("last" in one for one in bests)]
    return [*names[:1], *best, *(TRAINING + name for name in late[:1] if name in vocabulary.headline), *names[1:]]
