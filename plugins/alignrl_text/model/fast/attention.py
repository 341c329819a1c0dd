"""An attention function for transformers that reads packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from alignrl_text.model.fast.cache import SharedCache
from alignrl_text.model.fast.flat_cache import FlatCache
from alignrl_text.model.fast.layout import Packing, RaggedPacking
from alignrl_text.model.fast.ragged import ragged_attention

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


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(QKᵀ) in fp32. Real scores reach 10,000, where bf16's steps are 64."""
    scores = (_stacked(query, key).float() @ key.float().mT).view(*query.shape[:3], -1)
    if mask is not None and mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    return (scores * scale if mask is None else torch.add(mask.float(), scores, alpha=scale)).softmax(-1)


class _RoundedWeights(torch.autograd.Function):
    """`_weights` in bf16. As in fused kernels, only the scores need fp32: the backward pass does without."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        weights, ctx.scale = _weights(query, key, mask, scale).bfloat16(), scale
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(query.bfloat16(), key.bfloat16(), weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, weights = ctx.saved_tensors
        of_scores = _stacked(torch._softmax_backward_data(gradient, weights, -1, weights.dtype).mul_(ctx.scale), key)
        return (of_scores @ key).view(query.shape), of_scores.mT @ _stacked(query, key), None, None


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(QKᵀ) V as it is written. On a CPU that takes half as long as torch's fused kernel."""
    rounds = value.dtype == torch.bfloat16 and (mask is None or not mask.requires_grad)
    weights = (_RoundedWeights.apply if rounds else _weights)(query, key, mask, scale).to(value.dtype)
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
    alignrl_packing: Packing | RaggedPacking | None = None,
    alignrl_cache: SharedCache | FlatCache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = _scale(query, options)
    if not query.is_cpu:  # the scorer's fused kernel takes one dtype, and the sampler should see what it sees
        query, key = query.to(value.dtype), key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        if alignrl_cache is not None:
            if alignrl_packing is None:
                return alignrl_cache.attend(query, key, value, scale), None
            alignrl_cache.remember(key, value)
        if alignrl_packing is None:
            return _attention(module, query, key, value, attention_mask, **options).contiguous(), None
        if isinstance(alignrl_packing, RaggedPacking):
            query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
            key, value = (states.index_select(0, alignrl_packing.keys) for states in (key, value))
            return ragged_attention(query, key, value, alignrl_packing.spans, scale)[None], None
        results = []
        for block in alignrl_packing.blocks:
            states = _rows(query, block.queries), _rows(key, block.keys), _rows(value, block.keys)
            results.append(_attention(module, *states, block.mask, **options).flatten(0, 1))
        joined = torch.cat(results) if len(results) > 1 else results[0]
        return joined.index_select(0, alignrl_packing.order)[None], None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
