"""Ridge regression on a stream of batches, which tunes its own penalty."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alignrl import Processes

RETENTION = 0.95
"""The weight that earlier batches keep when a new one comes, since the policy and its returns move."""
FIRST_PENALTY, PENALTY_RANGE = 3.0, (1e-3, 1e4)
"""Penalties are added to the diagonal of the inputs' correlation matrix."""
PENALTY_STEP = 2.0
"""The penalty's logarithm moves by this times a correlation after each batch."""
RECENT = 3
TINY = torch.finfo(torch.float32).tiny

Samples = tuple[Tensor, Tensor, Tensor]
"""`[K, width]` inputs, with their `[K]` targets and weights."""


class Ridge(nn.Module):
    """y = level + scale · (x - centre) · w, where w = (XᵀX + penalty · diag XᵀX)⁻¹ Xᵀy over recent batches.

    Each batch's targets are standardised by themselves, so a batch with an outlier counts no more than another.
    A new batch is also a test set: the penalty moves the way that would have predicted it better.
    """

    gram: Tensor
    moment: Tensor
    weight: Tensor
    slope: Tensor
    """d weight / d log penalty."""
    penalty: Tensor
    centre: Tensor
    level: Tensor
    deviations: Tensor
    """Those of the last batches' targets, newest first. Their median is the scale."""
    batches: Tensor

    def __init__(self, width: int, penalty: float = FIRST_PENALTY) -> None:
        super().__init__()
        vectors = dict.fromkeys(("moment", "weight", "slope", "centre"), (width,))
        for name, shape in {"gram": (width, width), "level": (), "deviations": (RECENT,), **vectors}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("penalty", torch.tensor(penalty))
        self.register_buffer("batches", torch.tensor(0))

    @property
    def is_fitted(self) -> bool:
        return bool(self.batches)

    def forward(self, inputs: Tensor) -> Tensor:
        scale = self.deviations[: int(self.batches) or 1].median()
        return self.level + scale * ((inputs - self.centre) @ self.weight)

    @torch.no_grad()
    def fit(self, parts: Sequence[Samples], processes: Processes) -> None:
        """Take in one batch, of which each process gives any number of parts."""
        nothing = self.gram[:0], self.level.new_zeros(0), self.level.new_zeros(0)
        inputs, targets, weights = (torch.cat(column) for column in zip(nothing, *parts, strict=True))
        weights = weights / processes.sum(weights.sum())
        centre = processes.sum(weights @ inputs)
        level = processes.sum(weights @ targets)
        level += processes.sum(weights @ (targets - level))  # so that equal targets leave exactly nothing
        largest = max(processes.gather(float((targets - level).abs().max()) if len(targets) else 0.0)) or 1.0
        inputs, targets = (inputs - centre) * weights.sqrt()[:, None], (targets - level) / largest * weights.sqrt()
        deviation = processes.sum(targets @ targets).sqrt()
        targets = targets / deviation.clamp(min=TINY)
        gram, moment = processes.sum(inputs.T @ inputs), processes.sum(targets @ inputs)
        if not (gram.isfinite().all() and moment.isfinite().all()):
            return  # the policy's own update is skipped too, and the run says so

        if deviation:
            self._tune(gram, moment)
        self.gram.lerp_(gram, 1 - RETENTION)
        self.moment.lerp_(moment, 1 - RETENTION)
        self.centre, self.level = centre, level
        self.deviations = torch.cat([largest * deviation[None], self.deviations[:-1]])
        self.batches += 1
        self._solve()

    def _tune(self, gram: Tensor, moment: Tensor) -> None:
        """The step is the correlation between the batch's errors and what a larger penalty would have changed."""
        gain = self.slope @ (moment - gram @ self.weight)
        error = 1 - self.weight @ (2 * moment - gram @ self.weight)
        correlation = gain / (error * (self.slope @ gram @ self.slope)).clamp(min=TINY).sqrt()
        self.penalty = (self.penalty * (PENALTY_STEP * correlation.clamp(-1, 1)).exp()).clamp(*PENALTY_RANGE)

    def _solve(self) -> None:
        variances = self.gram.diagonal()
        # The floor keeps an input that varies only by rounding from being scaled up.
        ridge = self.penalty * (variances + 1e-3 * variances.mean() + 1e-10)
        factor, failed = torch.linalg.cholesky_ex(self.gram + ridge.diag())
        if failed:  # too small a penalty for fp32; the last weights serve until it has grown
            self.penalty = self.penalty * 10
            return
        self.weight = torch.cholesky_solve(self.moment[:, None], factor)[:, 0]
        self.slope = -torch.cholesky_solve((ridge * self.weight)[:, None], factor)[:, 0]
