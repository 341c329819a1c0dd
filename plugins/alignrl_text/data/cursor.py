"""The order in which a run takes its rows."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from alignrl import Setup

T = TypeVar("T")


def shuffled_stream(rows: Sequence[T], run: Setup) -> Callable[[int, int], list[T]]:
    """A function from an iteration and a count to that iteration's rows. Each epoch has its own order.

    The position follows from the iteration, so there is nothing to save for a resume.
    """

    @lru_cache(maxsize=2)
    def order(epoch: int) -> NDArray[np.int64]:
        return run.rng("data order", epoch).permutation(len(rows))

    def take(iteration: int, count: int) -> list[T]:
        places = (divmod(place, len(rows)) for place in range((iteration - 1) * count, iteration * count))
        return [rows[order(epoch)[index]] for epoch, index in places]

    return take
