"""`alignrl sanity`: comparing what the installed methods compute with known answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from alignrl.config.registry import Registry
from alignrl.system.errors import UserError, describe, suggest


def _shown(numbers: ArrayLike) -> str:
    return " ".join(f"{number:.6g}" for number in np.ravel(numbers))


@dataclass(frozen=True)
class Comparison:
    """One row of the table."""

    title: str
    expected: str
    obtained: str
    passed: bool

    @classmethod
    def close(cls, title: str, expected: ArrayLike, obtained: ArrayLike, tolerance: ArrayLike) -> Comparison:
        passed = np.shape(expected) == np.shape(obtained) and np.all(
            np.abs(np.subtract(obtained, expected)) <= np.asarray(tolerance)
        )
        return cls(title, f"{_shown(expected)} ± {np.asarray(tolerance).max():.2g}", _shown(obtained), bool(passed))

    @classmethod
    def within(cls, title: str, low: float, high: float, obtained: float) -> Comparison:
        return cls(title, f"{low:g} to {high:g}", _shown(obtained), bool(low <= obtained <= high))


SanityCheck = Callable[[], Iterable[Comparison]]


def sanity(only: str | None = None) -> Iterator[Comparison]:
    """Run the plugins' checks, or those with `only` in their name. A check or plugin that breaks is a failed row."""
    registry = Registry()
    checks = [(check.__name__.replace("_", "-"), check) for _, check in registry.contributions("alignrl_sanity_checks")]
    chosen = [(name, check) for name, check in checks if only is None or only in name]
    if only is not None and not chosen:
        raise UserError(f"No check is called '{only}'. {suggest(only, dict(checks))}")
    for problem in registry.problems:
        yield Comparison("plugins", "all load", problem, passed=False)
    for name, check in chosen:
        try:
            yield from check()
        except Exception as error:
            yield Comparison(name, "no error", describe(error), passed=False)
