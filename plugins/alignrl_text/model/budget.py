"""How many tokens one pass may hold, and how many the sampler's cache may."""

from typing import Any

import torch

from alignrl_text.model.options import ModelOptions

ACTIVATION_BYTES = 64
"""What a training pass keeps for each token, layer and unit of width, roughly, in bf16."""
CPU_ACTIVATION_BUDGET = 640 * 2**20
TOKEN_BUDGET_RANGE = (256, 32768)
CPU_CACHE_PASSES = 16
"""Sampling keeps no activations, so on a CPU its cache may hold this many passes' tokens."""
RESIDENT_BYTES = {"adapted": 8, "whole": 40}
"""The most that a run holds for each of the model's weights: with a critic, a reference and the optimizer's state."""


def activation_bytes_per_token(config: Any, options: ModelOptions) -> int:
    text = config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 1)
    # With recomputation only each layer's fp32 input is kept, and one layer's activations.
    per_unit = 4 * layers + 2 * ACTIVATION_BYTES if options.gradient_checkpointing else ACTIVATION_BYTES * layers
    return int(per_unit * getattr(text, "hidden_size", 1024))


def _gpu_room(parameters: int, options: ModelOptions, device: torch.device) -> int:
    """The bytes for activations, and in their turn for the cache: half of what the weights leave."""
    total = torch.cuda.get_device_properties(device).total_memory
    resident = parameters * RESIDENT_BYTES["adapted" if options.trains_adapter else "whole"]
    return int(max(total // 8, (total - resident) // 2))


def token_budget(config: Any, parameters: int, options: ModelOptions, device: torch.device) -> int:
    """From the model and the device, never from what is free just now, so that a run can be repeated."""
    room = _gpu_room(parameters, options, device) if device.type == "cuda" else CPU_ACTIVATION_BUDGET
    fewest, most = TOKEN_BUDGET_RANGE
    return options.micro_batch_tokens or min(max(room // activation_bytes_per_token(config, options), fewest), most)


def cache_budget(config: Any, parameters: int, options: ModelOptions, device: torch.device, dtype: torch.dtype) -> int:
    """A user who lowers `micro_batch_tokens` to save memory gets a smaller cache too."""
    tokens = token_budget(config, parameters, options, device)
    if device.type != "cuda":
        return CPU_CACHE_PASSES * tokens
    text = config.get_text_config()
    width, heads = getattr(text, "hidden_size", 1024), getattr(text, "num_attention_heads", 1)
    keys = (getattr(text, "num_key_value_heads", None) or heads) * (getattr(text, "head_dim", None) or width // heads)
    per_token = 2 * keys * getattr(text, "num_hidden_layers", 1) * dtype.itemsize
    room = min(_gpu_room(parameters, options, device), tokens * activation_bytes_per_token(config, options))
    return int(max(room // per_token, tokens))
