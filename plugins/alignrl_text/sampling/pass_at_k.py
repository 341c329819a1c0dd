"""pass@k: the chance that at least one of k completions of a prompt is right."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from alignrl import Metrics, mean_interval


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate from n samples of which c passed: 1 − C(n − c, k) / C(n, k).

    Chen et al., 2021, "Evaluating large language models trained on code".
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def pass_metrics(
    scores: Sequence[float | None], prompts: Sequence[int], largest_k: int, threshold: float | None, suffix: str = ""
) -> Metrics:
    """pass@k for k = 1, 2, 4, ... and `largest_k`, as means over the prompts. With no threshold, scores must be 0 or 1.

    A completion with no score is left out, and so is a prompt that has fewer than k with one.
    """
    if threshold is None and not set(scores) <= {0, 1, None}:
        return {}
    outcomes: dict[int, list[bool]] = defaultdict(list)
    for prompt, score in zip(prompts, scores, strict=True):
        if score is not None:
            outcomes[prompt].append(score >= (1 if threshold is None else threshold))
    metrics: Metrics = {}
    for k in sorted({largest_k, *(2**power for power in range(largest_k.bit_length()))}):
        if chances := [pass_at_k(len(own), sum(own), k) for own in outcomes.values() if len(own) >= k]:
            name, interval = f"pass@{k}{suffix}", mean_interval(chances, range(len(chances)), share=True)
            metrics |= {name: fmean(chances), f"{name}_interval": interval}
    return metrics
