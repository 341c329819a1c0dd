"""Keeping a run apart from the global modes of the program that calls it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def default_modes() -> Iterator[None]:
    """Compute as a fresh process would. CUDA's TF32 stays as it is, since users choose it for speed."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, since it slows every call of torch
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        if matmul.fp32_precision in ("bf16", "tf32"):
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        yield
