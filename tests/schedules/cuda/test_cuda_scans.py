import pytest
from numpy.testing import assert_allclose
from scan_programs import CASES, derivatives


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
def test_values_and_gradients_are_pytorchs(run, name, seed):
    inputs, outputs, arrays, expected = derivatives(CASES[name], "float32", 1)
    for ours, theirs in zip(run(inputs, outputs, arrays, seed % 3 or None), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
