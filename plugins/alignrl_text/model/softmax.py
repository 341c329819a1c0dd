"""From logits to the policy's probabilities: the temperature, top-k and top-p."""

from dataclasses import dataclass

import torch
from torch import Tensor

from alignrl_text.model.fast.output_layer import LOWEST, blocks

FIRST_CANDIDATES = 256
"""Top-p sorts only the likeliest tokens, and more of them only if they fall short."""


@dataclass(frozen=True)
class Softmax:
    """How logits become the policy's probabilities: the temperature, then top-k, then top-p.

    The sampler and the scorer both use it, so the gradient is that of the distribution which was sampled.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def truncated(self, logits: Tensor, taken: Tensor | None = None) -> Tensor:
        """`[K, vocabulary]` logits, after the temperature, with the tail made impossible.

        The `[K]` tokens that were `taken` always stay, since an update or the reference may have moved them into it.
        """
        if not self.truncates:
            return logits
        with torch.no_grad():
            dropped = torch.cat([logits[rows] < self._lowest_kept(logits[rows].float()) for rows in blocks(logits)])
            if taken is not None:
                dropped.scatter_(1, taken[:, None], False)
        return logits.masked_fill(dropped, LOWEST)

    def _lowest_kept(self, logits: Tensor) -> Tensor:
        """`[K, 1]`: the logit that ends the smallest set with `top_p` of the mass of the `top_k`. Ties stay too."""
        if self.top_k is not None:
            logits = logits.topk(min(self.top_k, logits.shape[1])).values
        if self.top_p == 1:
            return logits[:, -1:]
        total, count = logits.logsumexp(1, keepdim=True), FIRST_CANDIDATES
        while True:
            top = logits.topk(min(count, logits.shape[1])).values
            is_short = (top - total).exp().cumsum(1) < self.top_p
            if count >= logits.shape[1] or not is_short[:, -1].any():
                return top.gather(1, is_short[:, :-1].sum(1, keepdim=True))
            count *= 8
