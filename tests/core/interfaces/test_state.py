import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alignrl import UserError, load_module_state, module_state


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


@pytest.mark.parametrize("frozen", [slice(0), slice(1), slice(None)], ids=["nothing", "a layer", "everything"])
def test_a_state_loads_whatever_is_frozen(frozen):
    source, target = network(), network()
    source(torch.randn(4, 2))
    target[frozen].requires_grad_(False)
    load_module_state(target, module_state(source))
    assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.bias"), "lacks 0.bias"),
        (lambda state: state.update(other=torch.zeros(1)), "has no other"),
        (lambda state: state.update({"0.bias": torch.zeros(1)}), r"\[1\], not \[3\]"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    state, target = module_state(network()), network()
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    change(state)
    with pytest.raises(UserError, match=message):
        load_module_state(target, state)
    assert_close(dict(target.state_dict()), before, atol=0, rtol=0)
