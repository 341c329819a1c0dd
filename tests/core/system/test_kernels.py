import pytest
import torch
from torch.testing import assert_close

from alignrl.system import kernels


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_linear_matches_torchs_up_to_second_derivatives(transposed, frozen, monkeypatch):
    monkeypatch.setattr(kernels, "LARGE_MATMUL", 1)
    monkeypatch.setattr(kernels, "_onednn_beats_mkl", lambda: True)
    torch.manual_seed(0)
    inputs, bias = torch.randn(2, 3, 5, requires_grad=True), torch.randn(4, requires_grad=True)
    stored = torch.randn((5, 4) if transposed else (4, 5), requires_grad=not frozen)
    leaves, results = [inputs, bias] if frozen else [inputs, bias, stored], []
    for matmul in (kernels.linear, torch.nn.functional.linear):
        output = matmul(inputs, stored.T if transposed else stored, bias)
        first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
        results.append((output, first, torch.autograd.grad(sum(part.square().sum() for part in first), leaves)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("features", "wins"),
    [
        pytest.param({"sse4a": True, "avx512_f": True}, True, id="Zen 4"),
        pytest.param({"sse4a": True, "avx512_f": False}, False, id="Zen 3"),
        pytest.param({"sse4a": False, "avx512_f": True}, False, id="Xeon"),
        pytest.param({"neon": True}, False, id="Arm"),
    ],
)
def test_fp32_goes_through_onednn_only_on_amd_with_avx512(features, wins, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(kernels, "has_onednn", lambda dtype: True)
    assert kernels._onednn_beats_mkl.__wrapped__() == wins


@pytest.mark.parametrize("transposed", [False, True])
def test_linear_matches_torchs_under_autocast(transposed, monkeypatch):
    monkeypatch.setattr(kernels, "LARGE_MATMUL", 1)
    torch.manual_seed(0)
    # Small integers, which bf16 holds exactly.
    shapes = [(2, 3, 5), (5, 4) if transposed else (4, 5), (4,)]
    inputs, stored, bias = leaves = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    gradient, results = torch.randint(-2, 3, (2, 3, 4)), []
    for matmul in (kernels.linear, torch.nn.functional.linear):
        with torch.autocast("cpu"):
            output = matmul(inputs, stored.T if transposed else stored, bias)
        results.append((output, torch.autograd.grad((output * gradient).sum(), leaves)))
    assert_close(*results, atol=0, rtol=0)
