"""How many tokens one pass may hold."""

from typing import Any

import torch

from alignrl_text.model.options import ModelOptions

ACTIVATION_BYTES = 64
"""What a training pass keeps for each token, layer and unit of width, roughly, in bf16."""
CPU_ACTIVATION_BUDGET = 640 * 2**20
TOKEN_BUDGET_RANGE = (256, 32768)


def activation_bytes_per_token(config: Any, options: ModelOptions) -> int:
    text = config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 1)
    # With recomputation only each layer's fp32 input is kept, and one layer's activations.
    per_unit = 4 * layers + 2 * ACTIVATION_BYTES if options.gradient_checkpointing else ACTIVATION_BYTES * layers
    return int(per_unit * getattr(text, "hidden_size", 1024))


def default_token_budget(config: Any, options: ModelOptions, device: torch.device) -> int:
    """From the model and the kind of device, never from what is free just now, so that a run can be repeated."""
    room = (
        torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else CPU_ACTIVATION_BUDGET
    )
    fewest, most = TOKEN_BUDGET_RANGE
    return int(min(max(room // activation_bytes_per_token(config, options), fewest), most))
