"""Getting true fp32 from torch, for the checks and figures that rounding would spoil."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


@contextmanager
def exact_matmuls() -> Iterator[None]:
    """Switch off TF32 and its kin, which round the inputs of fp32 products. NVIDIA's containers switch them on."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # this older setting cannot be read once the newer ones contradict it
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def matmul_error(device: torch.device) -> float:
    """The relative error of an fp32 product on this device, as measured: a driver can be set to force TF32."""
    matrix = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    found = torch.nn.functional.linear(matrix.to(device), matrix.to(device)).cpu()
    expected = matrix.double() @ matrix.double().T
    return float((found - expected).abs().mean() / expected.abs().mean())
