"""The unit of a reward: how much it varies when training begins."""

import torch
from torch import Tensor

from alignrl import Processes, State
from alignrl_policy_gradient.advantages.groups import group_centred

SAMPLES = 256
TAIL = 0.05
"""The share of samples at each end that may be outliers."""
SINGLES = -1


def winsorized(values: Tensor) -> Tensor:
    """The values with each tail moved in to its edge, unless that leaves them all equal, as with a rare success."""
    ordered, tail = values.sort().values, round(TAIL * len(values))
    low, high = ordered[tail], ordered[-1 - tail]
    return values.clamp(low, high) if low < high else values


class Spread:
    """The standard deviation of the first 256 samples. It is fixed after them, so that the objective stands still.

    A batch whose samples are all equal says nothing of the scale, so it is not counted. Until one is, this is 0.
    """

    def __init__(self, processes: Processes) -> None:
        self.processes = processes
        self.load_state({"samples": [], "groups": []})

    def observe(self, samples: Tensor, groups: Tensor | None = None) -> None:
        """Every process gives its `[N]`. Each sample is compared with its own group, or else with its own batch."""
        if len(self.samples) >= SAMPLES:
            return
        mine = samples.cpu(), torch.zeros(len(samples), dtype=torch.long) if groups is None else groups.cpu()
        samples, groups = map(torch.cat, zip(*self.processes.gather(mine), strict=True))
        if len(samples) == 1:
            self._observe_single(float(samples))
        elif group_centred(samples, groups).any():
            self.samples += samples.tolist()
            self.groups += (groups.unique(return_inverse=True)[1] + len(self.groups)).tolist()
            self._measure()

    def _observe_single(self, sample: float) -> None:
        """A batch of one has nothing to be compared with but the others of its kind."""
        if self.samples != [sample]:
            self.samples.append(sample)
            self.groups.append(SINGLES)
            self._measure()

    def _measure(self) -> None:
        self.deviation = 0.0
        if len(self.samples) > len(set(self.groups)):
            samples, groups = torch.tensor(self.samples, dtype=torch.float64), torch.tensor(self.groups)
            robust, plain = (group_centred(some, groups).square().sum() for some in (winsorized(samples), samples))
            self.deviation = float((robust or plain) / (len(samples) - len(set(self.groups)))) ** 0.5

    def state(self) -> State:
        return {"samples": self.samples, "groups": self.groups}

    def load_state(self, state: State) -> None:
        self.samples: list[float] = list(state["samples"])
        self.groups: list[int] = list(state["groups"])
        self._measure()
