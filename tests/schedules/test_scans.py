"""Compiled scans and their gradients, against PyTorch loops."""

import pytest
from numpy.testing import assert_allclose
from scan_programs import CASES, ONLY_FLOAT32, derivatives
from schedule_tools import run


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("order", "seed"), [(1, None), (2, 1)])
def test_values_and_gradients_are_pytorchs(name, order, seed):
    exact = seed and name not in ONLY_FLOAT32
    inputs, outputs, arrays, expected = derivatives(
        CASES[name], f"float{64 if exact else 32}", order
    )
    for ours, theirs in zip(run(inputs, outputs, arrays, seed), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9 if exact else 1e-4, atol=1e-9 if exact else 1e-4)
