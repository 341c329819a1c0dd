"""Discounted sums and TD errors."""

import torch
from torch import Tensor

from alignrl import Batch


def discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """`[N, T]`: out[t] = Σ_k discount^k · terms[t + k]. Padding must hold zeros.

    Each pass doubles the span summed, so a row of T steps takes log T tensor operations.
    """
    sums, span = terms.clone(), 1
    while span < terms.shape[1]:
        sums[:, :-span] += discount**span * sums[:, span:]
        span *= 2
    return sums


def td_errors(batch: Batch) -> Tensor:
    """`[N, T]`: δ = r + γ V(s') - V(s)."""
    # The values cancel first, so that large ones do not round a small reward away.
    return batch.masked(batch.rewards - torch.sub(batch.values, batch.next_values, alpha=batch.gamma))
