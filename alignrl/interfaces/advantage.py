"""The interface of an advantage estimator."""

from abc import abstractmethod

from torch import Tensor

from alignrl.interfaces.batch import Batch
from alignrl.interfaces.component import Component, Diagnostics


class Advantage(Component):
    """How much better than expected was each step? It sees whole groups; the loop masks and whitens the result."""

    kind = "advantage"

    @abstractmethod
    def estimate(self, batch: Batch) -> Tensor | tuple[Tensor, Diagnostics]:
        """`[N, T]` advantages of `batch.rewards`."""

    def targets(self, batch: Batch, advantages: Tensor) -> Tensor:
        """`[N, T]`: what the critic, if there is one, is fitted to."""
        return advantages + batch.values
