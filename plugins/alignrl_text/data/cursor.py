"""The order in which a run takes its rows, and how far it has come."""

from functools import lru_cache

from alignrl import Setup, State


class Cursor:
    """Indices of `size` rows without end, in a new order for each epoch."""

    def __init__(self, size: int, run: Setup) -> None:
        self.size = size
        self._order = lru_cache(maxsize=2)(lambda epoch: run.rng("data order", epoch).permutation(size))
        self.position = 0
        self._iteration, self._start, self._is_restored = 0, 0, False

    def take(self, iteration: int, count: int) -> list[int]:
        """The next indices. An iteration may ask several times."""
        if iteration != self._iteration:
            if not self._iteration:  # any earlier iterations are taken to have been like this one
                self.position = (iteration - 1) * count
            self._start = self.position
        elif self._is_restored:  # the run was saved in the middle of this iteration, which now begins again
            self.position = self._start
        self._iteration, self._is_restored = iteration, False
        places = (divmod(place, self.size) for place in range(self.position, self.position + count))
        self.position += count
        return [int(self._order(epoch)[index]) for epoch, index in places]

    def state(self) -> State:
        return {"iteration": self._iteration, "start": self._start, "position": self.position}

    def load_state(self, state: State) -> None:
        self._iteration, self._start, self.position = state["iteration"], state["start"], state["position"]
        self._is_restored = True
