"""The streaming regression, against numpy's least squares."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from alignrl import Processes
from alignrl_policy_gradient import Ridge


def stream(ridge, batches, noise, rows=64, spoil=None):
    """Fit to a noisy linear function, and return the error on fresh inputs as a share of its variance."""
    generator = torch.Generator().manual_seed(0)
    width = len(ridge.weight)
    true = torch.randn(width, generator=generator) / width**0.5
    for number in range(batches):
        inputs = torch.randn(rows, width, generator=generator)
        targets = 50 + inputs @ true + noise * torch.randn(rows, generator=generator)
        targets[0] += 1e6 * (number == spoil)
        ridge.fit([(inputs, targets, torch.ones(rows))], Processes())
    inputs = torch.randn(1000, width, generator=generator)
    return float((ridge(inputs) - inputs @ true).var() / (inputs @ true).var())


@given(seed=st.integers(0, 1000), cut=st.integers(0, 40))
def test_one_batch_in_any_parts_gives_the_weighted_ridge_solution(seed, cut):
    rng = np.random.default_rng(seed)
    inputs, targets, weights = rng.normal(3, 2, (40, 5)), rng.normal(100, 7, 40), rng.uniform(0.1, 1, 40)
    ridge, columns = Ridge(5), [torch.tensor(column).float() for column in (inputs, targets, weights)]
    ridge.fit([[column[rows] for column in columns] for rows in (slice(cut), slice(cut, None))], Processes())

    centre, level = (np.average(column, 0, weights) for column in (inputs, targets))
    scaled = (inputs - centre) * weights[:, None] ** 0.5
    penalty_rows = np.diag((3 * (scaled**2).sum(0)) ** 0.5)
    solution = np.linalg.lstsq(np.vstack([scaled, penalty_rows]), [*(targets - level) * weights**0.5, *[0] * 5])[0]
    assert_close(ridge(columns[0]).numpy(), level + (inputs - centre) @ solution, atol=5e-3, rtol=0, check_dtype=False)


def test_the_penalty_falls_where_the_targets_can_be_predicted_and_rises_where_they_cannot():
    clean, noisy = Ridge(20), Ridge(200)
    assert stream(clean, 30, noise=0) < 0.02 and clean.penalty < 0.1
    stream(noisy, 60, noise=100)
    assert noisy.penalty > 6


def test_an_outlier_counts_as_no_more_than_one_batch():
    assert stream(Ridge(20), 30, noise=0, spoil=27) < 0.05


@pytest.mark.parametrize("inputs", [torch.ones(7, 3), torch.arange(21.0).view(7, 3), torch.ones(1, 3)])
def test_equal_targets_are_predicted_exactly(inputs):
    ridge, targets = Ridge(3), torch.full((len(inputs),), 100.1)
    for _ in range(2):
        ridge.fit([(inputs, targets, torch.ones(len(inputs)))], Processes())
    assert torch.equal(ridge(inputs), targets)


def test_a_batch_that_is_not_finite_is_left_out():
    ridge = Ridge(3)
    stream(ridge, 2, noise=0)
    before = {name: tensor.clone() for name, tensor in ridge.state_dict().items()}
    ridge.fit([(torch.full((4, 3), torch.nan), torch.arange(4.0), torch.ones(4))], Processes())
    assert_close(ridge.state_dict(), before)
