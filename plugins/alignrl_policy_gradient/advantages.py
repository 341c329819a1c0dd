"""Advantage estimators."""

from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor

from alignrl import Advantage, Batch, Component, Need, Probability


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


class GAE(Advantage):
    """Generalised advantage estimation: A_t = Σ_k (γλ)^k δ_{t+k}.

    Schulman et al., 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation", eq. 16.
    """

    name = "gae"
    unbiased = True
    needs = {Need.CRITIC}

    lam: Probability = 0.95
    """λ: 0 trusts the critic after one step, and 1 uses the whole return."""

    def estimate(self, batch: Batch) -> Tensor:
        return discounted_sums(td_errors(batch), batch.gamma * self.lam)


class TD(Advantage):
    """The one-step temporal-difference error: A_t = r_t + γ V(s_{t+1}) - V(s_t).

    Sutton and Barto, 2018, "Reinforcement Learning: An Introduction", section 13.5.
    """

    name = "td"
    unbiased = True
    needs = {Need.CRITIC}

    def estimate(self, batch: Batch) -> Tensor:
        return td_errors(batch)


class MonteCarlo(Advantage):
    """The return less a baseline: A_t = Σ_k γ^k r_{t+k} - V(s_t).

    Sutton and Barto, 2018, "Reinforcement Learning: An Introduction", sections 13.3 and 13.4.
    """

    name = "monte-carlo"
    unbiased = True

    baseline: bool = True
    """Subtract a critic's value. The critic also supplies the rest of an episode that was cut short."""

    def needed(self) -> Set[str]:
        return {Need.CRITIC if self.baseline else Need.EPISODES}

    def estimate(self, batch: Batch) -> Tensor:
        # The values in a sum of TD errors cancel, all but the first and the one after the row's end.
        return discounted_sums(td_errors(batch) if self.baseline else batch.masked(batch.rewards), batch.gamma)


class ReinforcePlusPlus(Advantage):
    """REINFORCE++: A_t = Σ_k γ^k r_{t+k}, with the KL in each step's reward, whitened over the whole batch.

    Hu, 2025, "REINFORCE++", arXiv:2501.03262.
    """

    name = "reinforce++"
    unbiased = True
    needs = {Need.EPISODES}

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        return {"algorithm": {"whiten": True, "kl_in": "reward"}}

    def estimate(self, batch: Batch) -> Tensor:
        return discounted_sums(batch.masked(batch.rewards), batch.gamma)
