"""Choosing the device and the precision, and suiting the process to them."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alignrl.errors import UserError

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
# glibc's mallopt parameters, with their defaults.
_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024
_MMAP_MAX, _DEFAULT_MMAP_MAX = -4, 65536
_MADV_HUGEPAGE = 14


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"device '{name}' cannot be used here: {reason}. Try device=auto.") from None
    return device


def _has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16"))


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and _has_bf16(device)) else torch.float32


def _glibc(function: str, *arguments: int) -> None:
    if _HAS_GLIBC:
        getattr(ctypes.CDLL(None), function)(*arguments)


def release_memory() -> None:
    """Hand freed memory back to the system."""
    _glibc("malloc_trim", 0)


def use_huge_pages() -> None:
    """Have the tensors that a run makes from here on lie in huge pages, which are quicker to fault in and to address.

    This marks address space at the top of glibc's heap, and takes no memory until it is used.
    """
    if not _HAS_GLIBC:
        return
    libc, size = ctypes.CDLL(None), os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE  # all of it would stop a fork
    libc.valloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(size)))
    if block:
        libc.madvise(block, ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(block)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed memory for the next tensor.

    It otherwise maps each large tensor afresh, and the page faults can cost more than the arithmetic.
    """
    # oneDNN otherwise keeps a kernel for each of 1,024 shapes, and text has new shapes in every batch.
    # Scattered through the heap, they stop freed tensors from merging, and memory creeps up.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    _glibc("mallopt", _MMAP_MAX, 0)
    _glibc("mallopt", _TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _glibc("mallopt", _MMAP_MAX, _DEFAULT_MMAP_MAX)
        _glibc("mallopt", _TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        release_memory()
