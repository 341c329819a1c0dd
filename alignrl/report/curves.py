"""Which charts a page has, and the points of their curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from alignrl.report.estimates import Estimate
from alignrl.report.groups import Group, vocabulary_of
from alignrl.report.logs import MAX_POINTS, Floats

AXES = ("iteration", "steps", "episodes")
MAX_CHARTS = 30
EARLY_SHARE = 0.2
MIN_ZOOM = 3
"""A close-up leaves out the early iterations, and is drawn if it magnifies the rest at least this much."""


@dataclass
class Curve:
    x: Floats
    y: Floats
    radius: Floats | None
    """Half the width of the confidence band. NaN at a point that has a single repeat."""

    @classmethod
    def of(cls, x: Floats, y: Estimate) -> Curve:
        known = np.isfinite(x) & np.isfinite(y.mean)
        radius = y.radius[known]
        return cls(x[known], y.mean[known], radius if np.isfinite(radius).any() else None)


@dataclass
class Chart:
    y: str
    x: str
    training: list[Curve]
    """A curve for each group."""
    validation: list[Curve]
    best: int | None = None
    """The iteration of a single run's best model."""
    limits: tuple[float, float] | None = None
    is_close_up: bool = False

    @property
    def is_validated(self) -> bool:
        return any(len(curve.x) for curve in self.validation)

    def heights(self, since: float = -math.inf) -> tuple[Floats, Floats]:
        """Of the points from an x on, and the radii of their bands."""
        curves = [*self.training, *self.validation]
        late = np.concatenate([curve.x for curve in curves]) >= since
        radii = [np.zeros(len(curve.x)) if curve.radius is None else np.nan_to_num(curve.radius) for curve in curves]
        return np.concatenate([curve.y for curve in curves])[late], np.concatenate(radii)[late]


class Curves:
    """The groups' metrics, averaged over the same windows of iterations."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.records = [record for group in groups for record in group.records]
        vocabulary = vocabulary_of(self.records)
        trained = {name: None for record in self.records for name in record.history.columns}
        self.validated = {name for record in self.records for name in record.validation.columns} - {"seconds", *AXES}
        banded = {f"{name}_stderr" for name in trained if any(record.repeats > 1 for record in self.records)}
        names = [name for name in [*trained, *sorted(self.validated - {*trained})] if name not in banded]
        self.names = vocabulary.in_order(
            sorted(names, key=lambda name: (name == "seconds", name not in self.validated))
        )

    def window(self, group: Group) -> int:
        return max(1, math.ceil(max(record.history.iterations for record in group.records) / MAX_POINTS))

    def of(self, group: Group, y: str, x: str) -> Curve:
        window = self.window(group)
        points = max(1, math.ceil(max(record.history.iterations for record in group.records) / window))
        xs, ys, stderrs = (
            np.array([record.history.averaged(name, window, points) for record in group.records])
            for name in (x, y, f"{y}_stderr")
        )
        counts = np.where(np.isfinite(stderrs), [[record.repeats] for record in group.records], 1)
        return Curve.of(Estimate.pooled(xs).mean, Estimate.pooled(ys, stderrs, counts))

    def validation(self, group: Group, name: str) -> Curve:
        found = [record.validation.by_iteration(name if name in self.validated else "") for record in group.records]
        iterations = sorted({iteration for values in found for iteration in values})
        ys = np.array([[values.get(iteration, np.nan) for iteration in iterations] for values in found])
        return Curve.of(np.array(iterations, float), Estimate.pooled(ys))

    def constants(self) -> dict[str, float]:
        """The metrics that never moved, which need no chart. The reward gets one anyway."""
        found = {}
        for name in self.names:
            logs = [record.history for record in self.records]
            logs += [record.validation for record in self.records if name in self.validated]
            values = np.concatenate([log.columns.get(name, []) for log in logs])
            if name not in ("iteration", "reward") and math.isclose(np.nanmin(values), np.nanmax(values), rel_tol=1e-6):
                found[name] = float(np.nanmin(values))
        return found

    def charts(self) -> list[Chart]:
        constants = self.constants()
        moving = [name for name in self.names if name not in constants]
        charts = [self._chart(name, "iteration") for name in [name for name in moving if name not in AXES][:MAX_CHARTS]]
        if "reward" in moving:
            against = ["kl", "steps"] if len(self.groups) > 1 else ["kl"]
            others = [self._chart("reward", name) for name in against if name in moving]
            charts[1:1] = [chart for chart in others if any(len(curve.x) for curve in chart.training)]
        is_compared = len(self.groups) > 1 or any(record.repeats > 1 for record in self.records)
        return [*(_close_up(charts[0]) if charts and is_compared else []), *charts]

    def _chart(self, y: str, x: str) -> Chart:
        validation = [self.validation(group, y) for group in self.groups] if x == "iteration" else []
        chart = Chart(y, x, [self.of(group, y, x) for group in self.groups], validation)
        if len(self.records) == 1 and chart.is_validated and self.records[0].best:
            chart.best = self.records[0].best.get("iteration")
        if x in AXES:
            chart.limits = _limits(*chart.heights())
        return chart


def _limits(heights: Floats, radii: Floats) -> tuple[float, float] | None:
    """Room for the bands, unless they are so wide, as over two seeds, that the curves would look flat."""
    if not len(heights) or (span := np.ptp(heights)) <= 1e-9 * np.abs(heights).max():
        return None
    low = max((heights - radii).min(), heights.min() - span / 2)
    high = min((heights + radii).max(), heights.max() + span / 2)
    return low - 0.06 * (high - low), high + 0.06 * (high - low)


def _close_up(chart: Chart) -> list[Chart]:
    """A first few terrible iterations would hide how the settings differ later."""
    last = max((curve.x[-1] for curve in chart.training if len(curve.x)), default=0)
    whole, late = chart.limits, _limits(*chart.heights(since=EARLY_SHARE * last))
    if not whole or not late or whole[1] - whole[0] < MIN_ZOOM * (late[1] - late[0]):
        return []
    return [replace(chart, limits=late, is_close_up=True)]
