"""Trust region policy optimisation."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from alignrl import Batch, Component, Current, Diagnostics, Need, Objective, Setup, Step

# The square of the relative residual that fp32 can still improve on.
SOLVED = 1e-10


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """An approximate x with A x = target, for the positive semi-definite A that `product` multiplies by."""
    solution, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = first_error = float(residual @ residual)
    for _ in range(steps):
        if error <= SOLVED * first_error:
            break
        image = product(direction)
        curvature = float(direction @ image)
        if not 0 < curvature < math.inf:
            break
        solution.add_(direction, alpha=error / curvature)
        residual.sub_(image, alpha=error / curvature)
        previous, error = error, float(residual @ residual)
        direction = residual.add(direction, alpha=error / previous)
    return solution


@torch.no_grad()
def _assign(parameters: list[nn.Parameter], flat: Tensor) -> None:
    for weight, values in zip(parameters, flat.split([weight.numel() for weight in parameters]), strict=True):
        weight.copy_(values.view_as(weight))


class TrustRegion(Objective):
    """TRPO: maximise the mean of ρA subject to a mean KL(π_old ‖ π) of at most δ, where ρ = π / π_old.

    The step is the natural gradient F⁻¹g, found by conjugate gradient and scaled so that ½ sᵀFs = δ. It then
    shrinks until the surrogate improves and the true KL is within δ; if it never does, the policy stays put.
    Schulman et al., 2015, "Trust Region Policy Optimization", eq. 14 and appendix C.
    """

    name = "trpo"
    needs = {Need.TRUST_REGION}
    stepwise = True

    max_kl: PositiveFloat = 0.01
    """δ: the most that one update may move the policy, in nats per step."""
    cg_steps: PositiveInt = 10
    """The most iterations of conjugate gradient. Each costs one Fisher-vector product."""
    damping: NonNegativeFloat = 0.01
    """Added to the Fisher matrix's diagonal."""
    search_steps: PositiveInt = 10
    """How many step lengths the line search tries."""
    shrink: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The factor between one length and the next."""
    value_epochs: NonNegativeInt = 10
    """Passes over the batch that fit the critic, after the policy's step. Only they use the learning rate."""
    value_minibatches: PositiveInt = 4
    """The critic's updates in each pass."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        return {"algorithm": {"epochs": 1, "minibatches": 1}}

    def setup(self, run: Setup) -> None:
        options = run.algorithm.options()
        if (updates := options.get("epochs", 1) * options.get("minibatches", 1)) > 1:
            run.say(
                f"Each batch gets {updates} trust-region steps, and each may use all of objective.max_kl. "
                "For TRPO as published, set algorithm.epochs=1 and algorithm.minibatches=1."
            )

    def loss(self, batch: Batch, policy: Current) -> Tensor:
        return -policy.ratio * batch.advantages

    def step(self, step: Step) -> Diagnostics:
        move = self._natural_step(step)
        figures = {"step_fraction": 0.0, "trust_kl": 0.0, "improvement": 0.0}
        if move is not None:
            figures |= self._search(step, move)
        step.fit_value(self.value_epochs, self.value_minibatches)
        return figures

    def _natural_step(self, step: Step) -> Tensor | None:
        def product(vector: Tensor) -> Tensor:
            return step.fisher_vector_product(vector).add(vector, alpha=self.damping)

        gradient = step.gradient()
        if not (norm := float(gradient.norm())):
            return None
        direction = conjugate_gradient(product, gradient.div_(-norm), self.cg_steps)
        curvature = float(direction @ product(direction))
        return direction.mul_(math.sqrt(2 * self.max_kl / curvature)) if 0 < curvature < math.inf else None

    def _search(self, step: Step, move: Tensor) -> dict[str, float]:
        start, loss = torch.cat([weight.detach().reshape(-1) for weight in step.parameters]), step.loss()
        for attempt in range(self.search_steps):
            fraction = self.shrink**attempt
            _assign(step.parameters, start.add(move, alpha=fraction))
            # Written so that NaN fails both tests.
            if (kl := step.kl()) <= self.max_kl and 0 < (improvement := loss - step.loss()) < math.inf:
                return {"step_fraction": fraction, "trust_kl": kl, "improvement": improvement}
        _assign(step.parameters, start)
        return {}
