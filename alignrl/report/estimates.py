"""Means over independent repeats, such as seeds, and the differences between two such means."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
Interval = list[float] | None


def t_quantile(degrees: Any) -> Any:
    from scipy.special import stdtrit

    return stdtrit(degrees, (1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Estimate:
    """A mean and its standard error. Each field is a number, or an array with one for each point of a curve."""

    mean: Any
    stderr: Any
    degrees: Any
    """Of freedom. With none, there is no interval."""

    @classmethod
    def pooled(cls, means: ArrayLike, stderrs: ArrayLike = 0.0, counts: ArrayLike = 1) -> Estimate:
        """Over the first axis, from sets of repeats that each give a mean, its standard error and a count.

        By default each set is a single repeat. One whose mean is NaN is left out.
        """
        known = np.isfinite(means)
        counts, values = np.where(known, counts, 0), np.where(known, means, 0)
        within = counts * (counts - 1) * np.square(np.where(counts > 1, stderrs, 0))
        with np.errstate(invalid="ignore", divide="ignore"):
            total = counts.sum(0)
            mean = (counts * values).sum(0) / total
            squares = (within + counts * np.square(values - mean)).sum(0)
            return cls(mean, np.sqrt(squares / (total - 1) / total), total - 1)

    def minus(self, other: Estimate) -> Estimate:
        """The difference from an independent mean, with Welch's degrees of freedom."""
        if min(self.degrees, other.degrees) < 1:
            return Estimate(self.mean - other.mean, np.nan, 0)
        variance = self.stderr**2 + other.stderr**2
        shares = self.stderr**4 / self.degrees + other.stderr**4 / other.degrees
        degrees = variance**2 / shares if shares else self.degrees + other.degrees
        return Estimate(self.mean - other.mean, np.sqrt(variance), degrees)

    @property
    def radius(self) -> Any:
        """Half the width of Student's interval, or NaN."""
        return t_quantile(self.degrees) * self.stderr if np.any(self.degrees > 0) else self.mean * np.nan

    @property
    def interval(self) -> Interval:
        radius = self.radius
        return [float(self.mean - radius), float(self.mean + radius)] if np.isfinite(radius) else None
