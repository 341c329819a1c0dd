import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions

from alignrl_gym import MLP, Categorical, with_backward
from alignrl_gym.distributions import Categoricals, Gaussian
from alignrl_gym.normalizer import Normalizer


def plain_forward(network, inputs):
    parameters = list(network.parameters())
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        inputs = getattr(torch, network.activation)(inputs @ weight.T + bias)
    return inputs @ parameters[-2].T + parameters[-1]


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(("sizes", "shape"), [([3, 2], (5,)), ([3, 8, 8, 2], (2, 3)), ([3, 128, 128, 2], (130, 1))])
def test_the_mlp_matches_plain_torch_up_to_its_second_derivative(sizes, shape, activation):
    torch.manual_seed(0)
    network, inputs = MLP(sizes, activation), torch.randn(*shape, 3, requires_grad=True)
    leaves = [inputs, *network.parameters()]

    def results(forward):
        with torch.no_grad():
            quiet = forward(inputs.detach())
        first = torch.autograd.grad(forward(inputs).sin().mean(), leaves)
        slopes = torch.autograd.grad(forward(inputs).sin().mean(), leaves, create_graph=True)
        return quiet, first, torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    torch.testing.assert_close(results(network), results(lambda x: plain_forward(network, x)))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("sizes", [[3, 2], [3, 8, 20, 2], [20, 128, 128, 2]])
@pytest.mark.parametrize("wrap", [lambda mlp: mlp, torch.nn.Sequential], ids=["mlp", "any module"])
def test_with_backward_adds_up_what_autograd_would(wrap, sizes, activation):
    torch.manual_seed(0)
    network, rows, pull = MLP(sizes, activation), torch.randn(130, sizes[0]), torch.randn(130, 2) / 130
    network.bias0.requires_grad_(False)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    expected = plain_forward(network, rows)
    for _ in range(2):
        outputs, backward = with_backward(wrap(network), rows)
        backward(pull)
    assert not outputs.requires_grad and network.bias0.grad is None
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close([weight.grad for weight in trained], torch.autograd.grad(expected, trained, 2 * pull))


@torch.no_grad()
def test_acting_follows_updates_and_a_copy_has_weights_of_its_own():
    network, inputs = MLP([3, 4, 2], "tanh"), torch.ones(1, 3)
    before = network(inputs)
    twin = copy.deepcopy(network)
    network.bias1.add_(1)
    twin.bias1.sub_(1)
    torch.testing.assert_close((network(inputs), twin(inputs)), (before + 1, before - 1))


def reference(distribution, outputs):
    """The same distribution as independent parts, from torch."""
    if isinstance(distribution, Gaussian):
        return [distributions.Normal(mean, distribution.log_std[i].exp()) for i, mean in enumerate(outputs.unbind(-1))]
    return [distributions.Categorical(logits=part) for part in outputs.split(getattr(distribution, "counts", 5), -1)]


@pytest.mark.parametrize(
    "make", [lambda std: Categorical(5), lambda std: Categoricals([2, 3]), lambda std: Gaussian(5, std)]
)
@torch.no_grad()
def test_distributions_agree_with_torch_and_sample_what_they_score(make):
    torch.manual_seed(0)
    (old, new), (outputs, moved) = (make(0.5), make(2.0)), torch.randn(2, 5)
    noise = old.noise(np.random.default_rng(0), (20_000,))
    actions, parts = torch.from_numpy(old.mode(outputs.numpy() + noise)), reference(old, outputs)
    columns = actions.reshape(len(actions), -1).unbind(-1)

    logprobs = old.logprobs(old(outputs.expand(len(actions), -1)), actions)
    torch.testing.assert_close(logprobs, sum(part.log_prob(a) for part, a in zip(parts, columns, strict=True)))
    torch.testing.assert_close(old.entropy(old(outputs)), sum(part.entropy() for part in parts))
    kl = sum(map(distributions.kl_divergence, parts, reference(new, moved)))
    torch.testing.assert_close(old.kl(old(outputs), new(moved)), kl)
    assert abs(logprobs.mean() + old.entropy(old(outputs))) < 4 * logprobs.std() / len(actions) ** 0.5


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.sampled_from([0.0, 1e3, -1e5]))
def test_the_running_scale_equals_the_scale_of_all_the_data(sizes, offset):
    chunks = torch.randn(sum(sizes) + 2, 2, generator=torch.Generator().manual_seed(0)).add(offset).split([*sizes, 2])
    normalizer, everything = Normalizer(2), torch.cat(chunks).double()
    for chunk in chunks:
        normalizer.observe(chunk)
    assert normalizer.mean.eq(0).all()
    normalizer.refresh()
    torch.testing.assert_close(normalizer.mean, everything.mean(0).float())
    torch.testing.assert_close(normalizer.deviation, everything.std(0, correction=0).float())
