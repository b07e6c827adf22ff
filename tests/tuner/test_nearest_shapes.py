"""A log that lacks a shape lends the configs of its nearest one."""

import numpy as np
import pytest
from tuning_helpers import product
from tvm import te, topi

import tuner
from tuner.cli.examples import l1_distance


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("nearest") / "products.jsonl"
    for rows in 48, 480:
        tuner.tune(*product(rows), trials=1, log=path, workers=1)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "nearest"), [(48, None), (60, "48x40, 40x56"), (400, "480x40, 40x56")]
)
def test_origins_name_the_nearest_shapes(log, rows, nearest):
    kernel = tuner.compile(*product(rows), log=log)
    assert [(origin.fallback, origin.nearest) for origin in kernel.origins] == [(None, nearest)]
    assert ("nearest" in str(kernel.origins[0])) == bool(nearest)
    a, b = (np.random.default_rng(0).random(s, "f4") for s in [(rows, 40), (40, 56)])
    np.testing.assert_allclose(kernel(a, b)[0], a @ b, rtol=1e-5)


def test_another_formula_borrows_nothing(log):
    a, b = te.placeholder((50, 40)), te.placeholder((56, 40))
    with pytest.warns(tuner.LogWarning):
        kernel = tuner.compile([a, b], [topi.exp(l1_distance(a, b))], log=log)
    assert not any(origin.nearest for origin in kernel.origins)
