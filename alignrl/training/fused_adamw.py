"""Calling torch's fused AdamW kernel directly. On a small network, `step` spends twice as long in Python as in it."""

import torch
from torch import Tensor, nn


def is_plain(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its `step` would do nothing but call the kernel once, on state that exists."""
    if type(optimizer) is not torch.optim.AdamW or len(optimizer.param_groups) != 1:
        return False
    [group] = optimizer.param_groups
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(group["fused"] and not (group["amsgrad"] or has_hooks)) and all(
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.grad is not None
        and optimizer.state.get(weight)
        for weight in group["params"]
    )


@torch.no_grad()
def step(optimizer: torch.optim.Optimizer, grad_scale: Tensor | None) -> None:
    [group] = optimizer.param_groups
    weights, (beta1, beta2) = group["params"], group["betas"]
    states = [optimizer.state[weight] for weight in weights]
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    torch._foreach_add_(steps, 1)
    gradients = [weight.grad for weight in weights]
    torch._fused_adamw_(
        weights, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, grad_scale=grad_scale, **options
    )
