"""A quicker, leaner linear layer for CPUs."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

LARGE_MATMUL = 2**21
"""From this many multiplications, oneDNN repays its set-up."""


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN can multiply matrices of this type on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


@cache
def _onednn_beats_mkl() -> bool:
    """torch's fp32 matmuls are MKL's, which leaves AMD's AVX-512 unused. Without that, oneDNN is the slower."""
    features = torch.cpu.get_capabilities()
    is_amd = features.get("sse4a")
    return has_onednn(torch.float32) and bool(is_amd and features.get("avx512_f"))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, autocast and derivatives of any order included.

    In fp32 it takes the quicker library for the CPU. Under autocast torch keeps a cast copy of the weight for the
    backward pass, where this casts again.
    """
    if inputs.numel() * weight.shape[0] < LARGE_MATMUL or not inputs.is_cpu:
        return torch.nn.functional.linear(inputs, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        inputs = inputs.to(torch.get_autocast_dtype("cpu"))
    elif inputs.dtype == torch.float32 and not _onednn_beats_mkl():
        return torch.nn.functional.linear(inputs, weight, bias)
    matmul: Any = _Linear.apply if torch.is_grad_enabled() else _Linear.forward
    result: Tensor = matmul(inputs, weight, bias)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        dtype = inputs.dtype
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        # A bare bf16 matmul is oneDNN's already, and that way reads transposed inputs without a copy.
        if not has_onednn(dtype) or (dtype == torch.bfloat16 and bias is None):
            return torch.nn.functional.linear(inputs, weight, bias)
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, wanted = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        weight_gradient = None
        if wanted[1]:  # laid out as the weight is, so that adding it up needs no transposing
            columns = inputs.reshape(len(rows), -1).T
            weight_gradient = linear(rows.T, columns) if weight.is_contiguous() else linear(columns, rows.T).T
        return (
            linear(gradient, weight.T.to(gradient.dtype)) if wanted[0] else None,
            weight_gradient,
            rows.sum(0) if wanted[2] else None,
        )
