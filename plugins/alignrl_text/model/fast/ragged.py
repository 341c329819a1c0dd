"""Attention over texts of unequal length that lie end to end, by CUDA's fused kernels. It needs no padding or mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

WIDEST_FLASH_HEAD = 256
UNMASKED, CAUSAL_FROM_THE_END = 0, 2


@dataclass
class Spans:
    """Where each text's queries and keys begin, as `[texts + 1]` int32. Its queries are its last tokens."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    key_counts: Tensor | None = None
    """How many keys each text has, if they do not reach to the next text's start."""


def has_ragged_attention(device: torch.device) -> bool:
    """False inside `sdpa_kernel(SDPBackend.MATH)`, which asks for attention with second derivatives."""
    is_allowed = device.type == "cuda" and torch.backends.cuda.mem_efficient_sdp_enabled()
    return is_allowed and kernels_are_right(device)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def kernels_are_right(device: torch.device) -> bool:
    """Whether they match plain attention, with its gradients. The check against the model sees only the results."""
    generator, starts = torch.Generator().manual_seed(0), torch.tensor([[0, 5, 8], [0, 5, 12]], dtype=torch.int32)
    *states, gradient = (torch.randn(*shape, 64, generator=generator) for shape in [(8, 4), (12, 2), (12, 2), (8, 4)])
    visible = torch.block_diag(torch.ones(5, 5).tril(), torch.ones(3, 7).tril(4)).bool()
    spans = Spans(starts[0].to(device), starts[1].to(device), 5, 7)

    def plain(*states: Tensor) -> Tensor:
        query, key, value = (one.transpose(0, 1) for one in states)
        return scaled_dot_product_attention(query, key, value, visible, scale=0.1, enable_gqa=True).transpose(0, 1)

    def fused(dtype: torch.dtype, *states: Tensor) -> Tensor:
        query, key, value = (one.to(device, dtype) for one in states)
        return ragged_attention(query, key, value, spans, 0.1).float().cpu()

    def results(attend: Callable[..., Tensor]) -> Tensor:
        result = attend(*(one.requires_grad_() for one in states))
        return torch.cat([one.flatten() for one in (result, *torch.autograd.grad(result, states, gradient))])

    expected, dtypes = results(plain), [torch.float32, *([torch.bfloat16] if _has_flash(device) else [])]
    try:
        return all((results(partial(fused, dtype)) - expected).norm() < 0.02 * expected.norm() for dtype in dtypes)
    except RuntimeError:  # this GPU or this build of torch lacks a kernel
        return False


@cache
def _has_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def ragged_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """Causal attention. The states and the result are `[tokens, heads, width]`, and heads may share keys."""
    width, sharing = query.shape[2], query.shape[1] // key.shape[1]
    if value.dtype == torch.bfloat16 and width == value.shape[2] <= WIDEST_FLASH_HEAD and _has_flash(query.device):
        bounds = spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys
        attend = torch.ops.aten._flash_attention_forward.default
        return attend(query, key, value, *bounds, 0.0, True, False, scale=scale, seqused_k=spans.key_counts)[0]  # type: ignore[no-any-return]
    if spans.most_queries > 1:
        key, value = (states.repeat_interleave(sharing, 1) for states in (key, value))
        return _efficient(query, key, value, spans, scale, CAUSAL_FROM_THE_END)
    # This kernel cannot share keys. The heads that do so pose as queries, so that the cache is not copied.
    stacked = query.unflatten(1, (-1, sharing)).transpose(1, 2).flatten(0, 1)
    spans = Spans(spans.query_starts * sharing, spans.key_starts, sharing, spans.most_keys, spans.key_counts)
    result = _efficient(stacked, key, value, spans, scale, UNMASKED)
    return result.view(len(query), sharing, *result.shape[1:]).transpose(1, 2).flatten(1, 2)


def _efficient(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, mask: int) -> Tensor:
    states = [one.contiguous()[None] for one in (query, key, value)]
    bounds = spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys
    attend, trains = torch.ops.aten._efficient_attention_forward.default, any(one.requires_grad for one in states)
    result: Tensor = attend(*states, None, *bounds, 0.0, mask, trains, scale=scale, seqlen_k=spans.key_counts)[0]
    return result[0]
