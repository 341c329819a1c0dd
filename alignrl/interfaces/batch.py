"""The one trajectory batch that values, advantages and objectives share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from alignrl.interfaces.needs import Need

# exp(20) times any sane advantage is finite in fp32, and so is its square.
MAX_LOG_RATIO = 20.0

_PER_ROW = frozenset({"terminated", "finished", "group", "bootstrap", "final_observations"})
_COMPUTED_FOR = {
    "logprobs": Need.OLD_LOGPROBS,
    "ref_logprobs": Need.REFERENCE,
    "kl": Need.REFERENCE,
    "entropy": Need.ENTROPY,
    "values": Need.CRITIC,
    "bootstrap": Need.CRITIC,
}


def _not_computed(name: str) -> NoReturn:
    need = _COMPUTED_FOR.get(name)
    hint = f": add alignrl.Need.{need.name} to the component's `needs`" if need else ""
    raise AttributeError(f"'{name}' has not been computed{hint}")


class Batch:
    """N trajectories of up to T steps, as `[N, T]` tensors and a few `[N]` ones.

    A row is one episode, or a fragment of one. Its steps come first and its padding last. Reading a field
    that nothing declared a need for raises an error that names the need.
    """

    # From the task.
    mask: Tensor
    """`[N, T]`: true at real steps. Every row has at least one."""
    observations: Tensor
    """`[N, ...]`: whatever the task needs to score the rows again."""
    actions: Tensor
    """`[N, T, ...]`"""
    scores: Tensor
    """`[N, T]`: the raw reward of each step."""
    terminated: Tensor
    """`[N]`: nothing follows the last step. False where the row was cut short and must be bootstrapped."""
    finished: Tensor
    """`[N]`: the episode ended by itself. Text that hits the length cap is terminated but not finished."""
    group: Tensor
    """`[N]`: rows with one id share their start state. Ids are unique across processes."""
    final_observations: Tensor
    """`[N, ...]`: the observation after the last step. Required only if a row is not terminated."""
    sampler_logprobs: Tensor
    """`[N, T]`: the log-probs that the actions were drawn with, from a task whose sampler is not its scorer."""
    gamma: float

    # From the loop. All are zero at padding.
    logprobs: Tensor
    """`[N, T]`: log π(a|s) under the policy that sampled."""
    entropy: Tensor
    """`[N, T]`: that policy's entropy."""
    ref_logprobs: Tensor
    """`[N, T]`: log π(a|s) under the frozen starting policy."""
    kl: Tensor
    """`[N, T]`: `logprobs - ref_logprobs`."""
    rewards: Tensor
    """`[N, T]`: what the policy is to maximise, that is, the scores less any penalties."""
    values: Tensor
    """`[N, T]`: V(s) before the update."""
    bootstrap: Tensor
    """`[N]`: V of the state after the last step. Ignore it where the row is terminated, as `next_values` does."""
    advantages: Tensor
    """`[N, T]`"""
    targets: Tensor
    """`[N, T]`: what the value is fitted to."""

    def __init__(self, *, mask: Tensor, gamma: float = 1.0, **fields: Tensor) -> None:
        """Rows default to terminated and finished, each in its own group. Extra `[N, T, ...]` fields ride along."""
        self.mask, self.gamma = mask, gamma
        vars(self).update(fields)
        if "terminated" not in fields:
            self.terminated = mask.new_ones(len(mask))
        if "finished" not in fields:
            self.finished = self.terminated
        if "group" not in fields:
            self.group = torch.arange(len(mask), device=mask.device)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            _not_computed(name)

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        fields = self.tensors().items()
        if isinstance(rows, Tensor) and rows.dtype == torch.int64 and rows.dim() == 1:  # twice as fast
            index = rows.to(self.mask.device)
            return Batch(gamma=self.gamma, **{name: field.index_select(0, index) for name, field in fields})
        return Batch(gamma=self.gamma, **{name: field[rows] for name, field in fields})

    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def replace(self, **fields: Any) -> "Batch":
        return Batch(**(vars(self) | fields))

    def masked(self, per_step: Tensor) -> Tensor:
        """`per_step` with zeros at padding, even where it held NaN."""
        if self.mask.shape[1] == 1 and per_step.shape == self.mask.shape:  # a row of one step has no padding
            return per_step
        return torch.where(self.mask, per_step, 0)

    @property
    def lengths(self) -> Tensor:
        return self.mask.sum(1)

    @property
    def last_step(self) -> Tensor:
        """`[N, T]`: true at each row's last real step."""
        return torch.arange(self.mask.shape[1], device=self.mask.device) == self.lengths[:, None] - 1

    @property
    def end_values(self) -> Tensor:
        """`[N]`: what follows each row: zero after termination, else the bootstrap value."""
        if bool(self.terminated.all()):
            return torch.zeros_like(self.values[:, 0])
        return torch.where(self.terminated, 0, self.bootstrap)

    @property
    def next_values(self) -> Tensor:
        """`[N, T]`: V(s') for each step."""
        return self.masked(torch.where(self.last_step, self.end_values[:, None], self.values.roll(-1, 1)))

    def as_steps(self) -> "Batch":
        """Each step as a row of its own, for tasks whose steps can be scored apart."""
        rows, steps = self.mask.nonzero(as_tuple=True)
        fields = {
            name: field[rows] if name in _PER_ROW else field[rows, steps].unsqueeze(1)
            for name, field in self.tensors().items()
        }
        return Batch(gamma=self.gamma, **fields)

    def final_states(self) -> "Batch":
        """The state after each row's last step, as a batch of one-step rows."""
        return Batch(mask=self.mask[:, :1], observations=self.final_observations.unsqueeze(1))


@dataclass
class Scores:
    """What a task's policy, as it is now, says of a batch's steps."""

    logprobs: Tensor
    """`[N, T]`"""
    entropy: Tensor | None = None
    """`[N, T]`, when `Need.ENTROPY` is asked for."""
    hidden: Tensor | None = None
    """`[N, T, width]`, when `Need.HIDDEN` is asked for."""


class Current:
    """The policy being optimised, as an objective sees it: `[N, T]` tensors that carry gradients.

    Padding has a log-prob of 0 and a ratio of 1, and passes no gradient back.
    """

    logprobs: Tensor
    log_ratio: Tensor
    """log(π / π_old), held within ±20."""
    ratio: Tensor
    entropy: Tensor
    """Present when `Need.ENTROPY` is declared."""

    def __init__(self, batch: Batch, scores: Scores) -> None:
        self.logprobs = batch.masked(scores.logprobs)
        self.log_ratio = (self.logprobs - batch.masked(batch.logprobs)).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        self.ratio = self.log_ratio.exp()
        if scores.entropy is not None:
            self.entropy = batch.masked(scores.entropy)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            _not_computed(name)
