"""Estimating and steering the KL to the reference policy."""

from torch import Tensor

from alignrl import Batch, Current


def kl_loss(batch: Batch, policy: Current) -> Tensor:
    """`[N, T]`: ρ (log π/π_ref - 1) + 1, with ρ = π / π_old.

    Over actions drawn from π_old, its mean is KL(π ‖ π_ref) at that state, and its mean gradient is that KL's
    gradient. Differentiating the usual estimators gives zero (k1) or the gradient of the reverse KL (k3).
    """
    return policy.ratio * (policy.logprobs - batch.ref_logprobs - 1) + 1


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(p ‖ q) from log q/p at actions drawn from p. It is never negative."""
    return log_ratio.expm1() - log_ratio


def adapted_coefficient(coefficient: float, kl: float, target: float, rate: float) -> float:
    """Ziegler et al., 2019, "Fine-Tuning Language Models from Human Preferences", section 2.2."""
    return coefficient * (1 + rate * min(max(kl / target - 1, -0.2), 0.2))
