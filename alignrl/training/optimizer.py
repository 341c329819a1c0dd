"""The gradient step that every deep algorithm shares."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from alignrl.interfaces.options import Options
from alignrl.interfaces.state import State, full_tensor, is_sharded, placed_like
from alignrl.run.setup import Setup
from alignrl.system.errors import RunError

MAX_BAD_STEPS = 3
LONGEST_SUM = 2**17
"""In one long fp32 sum the late terms are lost: an embedding's norm would come out 0.3% short."""


class OptimizerOptions(Options):
    """The options of `Optimizer`, for an algorithm to inherit."""

    learning_rate: NonNegativeFloat = 3e-4
    """AdamW's learning rate, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to zero over the run."""
    decay_iterations: PositiveInt | None = None
    """End that fall after this many iterations and keep its last rate, so that the run's length does not change it."""
    warmup: NonNegativeInt = 0
    """Iterations over which the learning rate first rises."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Scale a larger gradient down to this norm. The policy's and the value's are clipped apart."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay of Adam's mean gradient."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of Adam's mean squared gradient."""
    adam_epsilon: PositiveFloat = 1e-8
    """The term added to Adam's denominator."""


class Optimizer:
    """Fused AdamW that sums gradients over processes, clips them, and lets nothing non-finite reach the weights."""

    def __init__(
        self,
        options: OptimizerOptions,
        groups: Sequence[tuple[Iterable[nn.Parameter], float | None]],
        run: Setup,
    ) -> None:
        """Each group is some parameters and their learning rate, or None for `options.learning_rate`."""
        self.options, self.processes, self.say = options, run.processes, run.say
        self.groups = [[weight for weight in weights if weight.requires_grad] for weights, _ in groups]
        self.peak_rates = [options.learning_rate if rate is None else rate for _, rate in groups]
        self.parameters = [weight for group in self.groups for weight in group]
        self.rates = list(self.peak_rates)
        # Made now, so that they do not land among a pass's freed activations and break that space up.
        self.moments = {
            weight: {
                "step": torch.zeros((), dtype=torch.float32, device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for weight in self.parameters
        }
        self._calls: dict[int, tuple[list[int], list[tuple[Any, ...]]]] = {}
        self.bad_steps = 0
        self.batch_weight = 1.0
        """The first group's gradient is multiplied by this after it is clipped."""

    def schedule(self, iteration: int, iterations: int) -> float:
        """Set the learning rates for an iteration, counted from 1, and return the first group's."""
        warmup = self.options.warmup
        if iteration <= warmup:
            factor = iteration / (warmup + 1)
        else:
            span = self.options.decay_iterations or iterations - warmup
            progress = min(iteration - 1 - warmup, span - 1) / span
            factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
            factor = factors[self.options.schedule]
        self.rates = [rate * factor for rate in self.peak_rates]
        return self.rates[0]

    def step(self, loss: float) -> float | None:
        """Apply and clear the gradients. `loss` is the sum over all processes of the losses behind them.

        Returns the first group's gradient norm, or None if the step was skipped for not being finite.
        """
        self._sum_gradients()
        weights = [[weight for weight in group if weight.grad is not None] for group in self.groups]
        gradients: list[list[Any]] = [[weight.grad for weight in group] for group in weights]
        norms = [_norm(group) for group in gradients]
        if not math.isfinite(loss + sum(norms)):
            self.skip()
            return None
        limit = self.options.max_grad_norm
        with torch.no_grad():
            for index, norm in enumerate(norms):
                excess = norm / limit if limit is not None and norm > limit else None
                if index == 0 and self.batch_weight != 1:
                    excess = (excess or 1) / self.batch_weight
                self._adamw(index, weights[index], gradients[index], excess)
        self.clear()
        self.bad_steps = 0
        return norms[0]

    def _adamw(self, index: int, weights: list[nn.Parameter], gradients: list[Tensor], excess: float | None) -> None:
        """The kernel behind `torch.optim.AdamW(fused=True)`, whose bookkeeping outweighs a small network's step.

        It divides the gradients by `excess` as it reads them.
        """
        key = [id(weight) for weight in weights]
        if index not in self._calls or self._calls[index][0] != key:
            self._calls[index] = key, self._kernel_calls(weights)
        options = self.options
        for places, alike, means, squares, steps, one in self._calls[index][1]:
            torch._foreach_add_(steps, one, alpha=1)
            torch._fused_adamw_(
                alike,
                [gradients[place] for place in places],
                means,
                squares,
                [],
                steps,
                lr=self.rates[index],
                beta1=options.adam_beta1,
                beta2=options.adam_beta2,
                weight_decay=options.weight_decay,
                eps=options.adam_epsilon,
                amsgrad=False,
                maximize=False,
                grad_scale=None if excess is None else one * excess,
            )

    def _kernel_calls(self, weights: list[nn.Parameter]) -> list[tuple[Any, ...]]:
        """The arguments that stay the same from step to step, for each set of weights that one call can take."""
        places: dict[object, list[int]] = {}
        for place, weight in enumerate(weights):
            places.setdefault((is_sharded(weight), weight.device, weight.dtype), []).append(place)
        calls = []
        for chosen in places.values():
            alike = [weights[place] for place in chosen]
            means, squares, steps = (
                [self.moments[weight][name] for weight in alike] for name in ("exp_avg", "exp_avg_sq", "step")
            )
            calls.append((chosen, alike, means, squares, steps, torch.ones_like(steps[0])))
        return calls

    def skip(self) -> None:
        """Drop a step that was not finite. The third in a row stops the run."""
        self.clear()
        self.bad_steps += 1
        if self.bad_steps >= MAX_BAD_STEPS:
            raise RunError(
                f"The loss or its gradient was not finite in {MAX_BAD_STEPS} updates in a row. None of them was "
                "applied. Look for a huge reward or learning rate, or a division by zero in a plugin."
            )
        self.say("Skipped an update whose loss or gradient was not finite.")

    def clear(self) -> None:
        for weight in self.parameters:
            weight.grad = None

    def _sum_gradients(self) -> None:
        if self.processes.count == 1:
            return
        # FSDP has already summed the gradients of sharded parameters.
        replicated = [weight for weight in self.parameters if not is_sharded(weight)]
        used = self.processes.sum(torch.tensor([int(weight.grad is not None) for weight in replicated]))
        for weight, count in zip(replicated, used.tolist(), strict=True):
            if count:
                weight.grad = self.processes.sum(torch.zeros_like(weight) if weight.grad is None else weight.grad)

    def state(self) -> State:
        return {"moments": list(self.moments.values()), "bad_steps": self.bad_steps}

    def load_state(self, state: State) -> None:
        self.bad_steps = state["bad_steps"]
        for moments, saved in zip(self.moments.values(), state["moments"], strict=True):
            for name, tensor in moments.items():
                tensor.copy_(placed_like(saved[name], tensor))


def _norm(gradients: list[Tensor]) -> float:
    pieces = [torch.linalg.vector_norm(one, dim=-1) if one.numel() > LONGEST_SUM else one for one in gradients]
    norms = (torch.linalg.vector_norm(torch.stack(torch._foreach_norm(alike))) for alike in _by_kind(pieces))
    return math.hypot(*(float(full_tensor(norm)) for norm in norms))


def _by_kind(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    """One operation cannot mix sharded tensors with whole ones, such as a critic's trunk and its head."""
    kinds: dict[type, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault(type(tensor), []).append(tensor)
    return kinds.values()
