"""An attention function for transformers that reads packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from alignrl_text.cache import SharedCache
from alignrl_text.layout import Packing

NAME = "alignrl"
FEW_SCORES = 2**16
"""Up to this many queries times keys, a head's scores take no more memory than a layer's other activations."""
FUSED_ONLY = ("dropout", "softcap", "position_bias")


def _rows(states: Tensor, index: Tensor) -> Tensor:
    """`[1, heads, tokens, width]` to `[rows, heads, length, width]`."""
    tokens = states.squeeze(0).transpose(0, 1)
    return tokens.index_select(0, index.flatten()).view(*index.shape, *tokens.shape[1:]).transpose(1, 2)


def _stacked(query: Tensor, key: Tensor) -> Tensor:
    """The queries of the heads that share keys, end to end, so that no head needs its own copy of those."""
    return query.reshape(*key.shape[:2], -1, query.shape[3])


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(QKᵀ) V as it is written. On a CPU that takes a third as long as torch's fused kernel."""
    scores = (_stacked(query, key) @ key.mT).view(*query.shape[:3], -1)
    if mask is not None and mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    weights = (scores * scale if mask is None else torch.add(mask.to(scores.dtype), scores, alpha=scale)).softmax(-1)
    return (_stacked(weights, key) @ value).view(*query.shape[:3], -1).transpose(1, 2)


def _fused(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    heads, groups, length = query.shape[1], key.shape[1], query.shape[2]
    if heads == groups or length == 1 or mask is None or mask.shape[1] > 1 or "position_bias" in options:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    # Given a mask, transformers would copy the keys for each head that shares them.
    mask, scale = mask.repeat(1, 1, heads // groups, 1), options.get("scaling")
    result = nn.functional.scaled_dot_product_attention(_stacked(query, key), key, value, mask, scale=scale)
    return result.reshape(len(query), heads, length, -1).transpose(1, 2)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """`[rows, queries, heads, width]`, by the quickest kernel for the device and the size."""
    queries, keys = query.shape[2], key.shape[2]
    if not query.is_cpu:
        return _fused(module, query, key, value, mask, **options)
    if queries * keys > FEW_SCORES or any(_is_set(options.get(name)) for name in FUSED_ONLY):
        # In bf16 the CPU's fused kernel takes up to three times as long.
        return _fused(module, query.float(), key.float(), value.float(), mask, **options).to(value.dtype)
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if mask is None and causal and queries > 1:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril_()
    return _by_products(query, key, value, mask, _scale(query, options))


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return float(options.get("scaling") or query.shape[3] ** -0.5)


def _is_set(option: Tensor | float | None) -> bool:
    return isinstance(option, Tensor) or bool(option)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    alignrl_packing: Packing | None = None,
    alignrl_cache: SharedCache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    query, key = query.to(value.dtype), key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        if alignrl_cache is not None:
            if alignrl_packing is None:
                return alignrl_cache.attend(query, key, value, _scale(query, options)), None
            alignrl_cache.remember(key, value)
        if alignrl_packing is None:
            return _attention(module, query, key, value, attention_mask, **options).contiguous(), None
        results = []
        for block in alignrl_packing.blocks:
            states = _rows(query, block.queries), _rows(key, block.keys), _rows(value, block.keys)
            results.append(_attention(module, *states, block.mask, **options).flatten(0, 1))
        joined = torch.cat(results) if len(results) > 1 else results[0]
        return joined.index_select(0, alignrl_packing.order)[None], None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
