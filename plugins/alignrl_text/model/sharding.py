"""Splitting a model's weights across processes, with FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from alignrl import full_tensor

if TYPE_CHECKING:
    from alignrl_text.model.network import Network


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that transformers itself treats as indivisible."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    stacked = [block for stack in model.modules() if isinstance(stack, nn.ModuleList) for block in stack]
    # Base classes count, since FSDP gives a block a subclass of its own.
    return [block for block in stacked if names & {base.__name__ for base in type(block).__mro__}]


def shard(network: Any, processes: int) -> None:
    """`network` is a module with a `device`, whose `forward` is the only way to its weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(network.device.type, (processes,))
    for module in [*transformer_blocks(network), network]:
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # The loss is already divided by the count over all processes, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def full_state_dict(model: nn.Module, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """A model's `state_dict` in full, with its weights in `dtype` and still tied. Every process must call this."""

    def whole(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        return full_tensor(tensor).to("cpu", dtype if is_weight else tensor.dtype)

    tensors = model.state_dict(keep_vars=True)
    full = {id(tensor): whole(tensor) for tensor in tensors.values()}
    return {name: full[id(tensor)] for name, tensor in tensors.items()}


@contextmanager
def gathered(network: Network) -> Iterator[None]:
    """Hold all the weights, inside the network's `forward`, so that each process can run as many passes as it likes."""
    blocks: list[Any] = transformer_blocks(network) if hasattr(network, "unshard") else []
    for block in blocks:
        block.set_reshard_after_forward(False)
        block.unshard()
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
