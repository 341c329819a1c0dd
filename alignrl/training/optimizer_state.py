"""Saving and restoring `torch.optim` optimizers, in a form that does not depend on the number of processes.

Their own `load_state_dict` would bring back the saved options, cast 8-bit state to the weight's dtype, and keep views
of the checkpoint's file.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alignrl.interfaces.state import State, is_sharded, placed_like


class OptimizerState:
    """What some optimizers have learned since they were created."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self.places = {weight: place for place, weight in enumerate(parameters)}
        self.groups = [(one, group) for one in optimizers for group in one.param_groups if group["params"]]
        self.initial = [copy.deepcopy(_entries(group)) for _, group in self.groups]

    def by_weight(self) -> dict[nn.Parameter, State]:
        found = {weight: one.state.get(weight, {}) for one, group in self.groups for weight in group["params"]}
        return {weight: found.get(weight, {}) for weight in self.parameters}

    def save(self) -> State:
        """Some optimizers keep running values in their groups. Those differ from what they were, and options do not."""
        groups = [
            {
                "weights": [self.places[weight] for weight in group["params"]],
                "changed": {
                    name: value for name, value in _entries(group).items() if _differs(value, initial.get(name))
                },
                "shared": {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
            }
            for (optimizer, group), initial in zip(self.groups, self.initial, strict=True)
        ]
        return {"moments": list(self.by_weight().values()), "groups": groups}

    @torch.no_grad()
    def load(self, state: State) -> None:
        moments = dict(zip(self.parameters, state["moments"], strict=True))
        # Format 1 has only AdamW's moments.
        saved_groups = {place: saved for saved in state.get("groups", []) for place in saved["weights"]}
        for optimizer, group in self.groups:
            for weight in group["params"]:
                current = optimizer.state[weight]
                restored = {
                    name: _restored(value, weight, current.get(name)) for name, value in moments[weight].items()
                }
                if "step" in restored and "step" not in current and not (group.get("fused") or group.get("capturable")):
                    restored["step"] = copy.deepcopy(moments[weight]["step"])  # torch counts steps on the CPU
                optimizer.state[weight] = restored
            first = group["params"][0]
            if saved := saved_groups.get(self.places[first]):
                group.update(_restored(saved["changed"], first))
                optimizer.state.update(_restored(saved["shared"], first))


def _entries(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "lr")}


def _differs(value: Any, initial: Any) -> bool:
    if isinstance(value, Tensor):
        return not (isinstance(initial, Tensor) and torch.equal(value, initial))
    if isinstance(value, list | tuple) and isinstance(initial, list | tuple) and len(value) == len(initial):
        return any(map(_differs, value, initial, strict=True))
    return bool(value != initial)


def _restored(saved: Any, weight: Tensor, current: Any = None) -> Any:
    """A copy of a saved value, with its tensors placed as an optimizer would have made them from the weight."""
    if isinstance(saved, dict):
        return {key: _restored(item, weight) for key, item in saved.items()}
    if isinstance(saved, list):
        return [_restored(item, weight) for item in saved]
    if not isinstance(saved, Tensor):
        return saved
    if isinstance(current, Tensor) and current.shape == saved.shape:
        target = current
    elif saved.shape == weight.shape:
        target = torch.empty_like(weight, dtype=saved.dtype)
    elif is_sharded(weight) and saved.dim():
        target = weight.new_empty(saved.shape, dtype=saved.dtype)
    else:
        return saved.to(weight.device, copy=True)
    return target.copy_(placed_like(saved, target))
