"""The gradient step that every deep algorithm shares."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alignrl.interfaces.optimizer import OptimizerOptions, TorchOptimizer
from alignrl.interfaces.state import State, full_tensor, is_sharded
from alignrl.run.setup import Setup
from alignrl.system.errors import RunError, UserError, describe
from alignrl.training import fused_adamw
from alignrl.training.optimizer_state import OptimizerState

MAX_BAD_STEPS = 3
LONGEST_SUM = 2**17
"""In one long fp32 sum the late terms are lost: an embedding's norm would come out 0.3% short."""


class Optimizer:
    """Steps the run's optimizer. It sums gradients over processes, clips them, and skips any that is not finite."""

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
        chosen = _chosen(run)
        self.optimizers = [
            [optimizer for alike in _by_type(group) for optimizer in _create(chosen, alike, rate, options)]
            for group, rate in zip(self.groups, self.peak_rates, strict=True)
        ]
        """The `torch.optim` optimizers of each group."""
        everything = [optimizer for optimizers in self.optimizers for optimizer in optimizers]
        self._scheduled = [(group, float(group["lr"])) for one in everything for group in one.param_groups]
        self._state = OptimizerState(everything, self.parameters)
        self.bad_steps = 0
        self.batch_weight = 1.0
        """The first group's gradient is multiplied by this after it is clipped."""

    @property
    def moments(self) -> dict[nn.Parameter, State]:
        """The optimizer's state for each parameter."""
        return self._state.by_weight()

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
        for group, peak in self._scheduled:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor
        return self.peak_rates[0] * factor

    def step(self, loss: float) -> float | None:
        """Apply and clear the gradients. `loss` is the sum over all processes of the losses behind them.

        Returns the first group's gradient norm, or None if the step was skipped for not being finite.
        """
        self._sum_gradients()
        gradients = [[grad for weight in group if (grad := weight.grad) is not None] for group in self.groups]
        norms = [_norm(group) for group in gradients]
        if not math.isfinite(loss + sum(norms)):
            self.skip()
            return None
        limit = self.options.max_grad_norm
        for index, norm in enumerate(norms):
            divisor = norm / limit if limit is not None and norm > limit else 1.0
            if gradients[index]:
                for optimizer in self.optimizers[index]:
                    _step(optimizer, divisor / self.batch_weight if index == 0 else divisor)
        self.clear()
        self.bad_steps = 0
        return norms[0]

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
        """It holds no option, so a resume may change the learning rate."""
        return self._state.save() | {"bad_steps": self.bad_steps}

    def load_state(self, state: State) -> None:
        self.bad_steps = state["bad_steps"]
        self._state.load(state)


def _chosen(run: Setup) -> TorchOptimizer:
    """An algorithm that keeps its `OptimizerOptions` apart from its own options gets the default optimizer."""
    if TorchOptimizer.kind in run.config.components():
        return run.component(TorchOptimizer)
    default: TorchOptimizer = run.config.registry.find(TorchOptimizer.kind, str(TorchOptimizer.default))()
    return default


def _create(
    chosen: TorchOptimizer, parameters: list[Any], learning_rate: float, options: OptimizerOptions
) -> list[torch.optim.Optimizer]:
    try:
        return chosen.create(parameters, learning_rate, options)
    except (TypeError, ValueError) as error:
        raise UserError(f"The optimizer '{chosen.name}' refused its options or weights. {describe(error)}") from error


def _step(optimizer: torch.optim.Optimizer, divisor: float) -> None:
    """Step with the gradients divided by `divisor`."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults["fused"]:
        # This is how `torch.amp.GradScaler` has the kernel divide as it reads, which saves a pass over the gradients.
        device = optimizer.param_groups[0]["params"][0].device
        scale = None if divisor == 1 else torch.full((), divisor, dtype=torch.float32, device=device)
        if fused_adamw.is_plain(optimizer):
            fused_adamw.step(optimizer, scale)
            return
        optimizer.grad_scale = scale  # type: ignore[attr-defined]
    elif divisor != 1:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            torch._foreach_div_(gradients, divisor)
    optimizer.step()


def _norm(gradients: list[Tensor]) -> float:
    pieces = [torch.linalg.vector_norm(one, dim=-1) if one.numel() > LONGEST_SUM else one for one in gradients]
    norms = (torch.linalg.vector_norm(torch.stack(torch._foreach_norm(alike))) for alike in _by_type(pieces))
    return math.hypot(*(float(full_tensor(norm)) for norm in norms))


def _by_type(tensors: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """One operation cannot mix sharded tensors with full ones, such as a critic's trunk and its head."""
    types: dict[type, list[Tensor]] = {}
    for tensor in tensors:
        types.setdefault(type(tensor), []).append(tensor)
    return types.values()
