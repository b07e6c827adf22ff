"""Registered rules, the included ones, and what happens without one."""

import itertools

import numpy as np
import pytest
import torch
from gradient_tools import assert_matches_torch, compiled, gradients, normal, placeholder
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import adjoint
from adjoint.rules import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))


def opaque(name, output):
    """`output` as an extern operator with the same inputs."""
    inputs = list(output.op.input_tensors)
    function = te.create_prim_func([*inputs, output])
    return te.extern_primfunc(inputs, function, name=name)


def torch_scan(name, x, axis, exclusive):
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    state = torch.full_like(x.select(axis, 0), float(name == "cumprod"))
    states = [state := state * v if name == "cumprod" else state + v for v in x.unbind(axis)]
    start = torch.full_like(state, float(name == "cumprod"))
    return torch.stack([start, *states[:-1]] if exclusive else states, axis)


@pytest.mark.parametrize(
    ("name", "axis", "exclusive"),
    list(itertools.product(["cumsum", "cumprod"], [0, -1, None], [False, True])),
)
def test_cumulative_with_zeros(name, axis, exclusive):
    x = normal(3, 4) * [[1, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 1]]
    assert_matches_torch(
        lambda x: getattr(topi, name)(x, axis, exclusive=exclusive),
        lambda x: torch_scan(name, x, axis, exclusive),
        x,
        order=2,
    )


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize("axis", [0, None])
def test_jacobian_of_cumulative(name, axis):
    x, value = placeholder((3, 2)), normal(3, 2)
    found = compiled([x], adjoint.differentiate(getattr(topi, name)(x, axis), [x]).result, [value])
    expected = torch.autograd.functional.jacobian(
        lambda x: torch_scan(name, x, axis, False), torch.tensor(value)
    )
    assert_allclose(found, [expected])


COMBINE = {
    "update": lambda old, new: new,
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "mean": lambda old, new: (old + new) / 2,
}


def sequential_scatter(data, targets, updates, mode):
    values = dict(zip(np.ndindex(data.shape), data.flatten(), strict=True))
    for target, update in zip(targets, updates.flatten(), strict=True):
        values[target] = COMBINE[mode](values[target], update)
    return torch.stack(list(values.values())).reshape(data.shape)


def with_zeros_for(mode, array):
    return array * (np.arange(array.size).reshape(array.shape) % 3 > 0) if mode == "mul" else array


@pytest.mark.parametrize("mode", [mode for mode in COMBINE if mode != "mean"])
def test_scatter_nd(mode):
    indices = np.array([[1, 0, 1, 1], [2, 0, 2, 2]])
    targets = [(i, j, k) for i, j in indices.T for k in range(2)]
    assert_matches_torch(
        lambda data, i, updates: topi.scatter_nd(data, i, updates, mode),
        lambda data, i, updates: sequential_scatter(data, targets, updates, mode),
        with_zeros_for(mode, normal(2, 3, 2)),
        indices,
        with_zeros_for(mode, normal(4, 2)),
        order=2 if mode in ("mul", "update") else 1,
    )


@pytest.mark.parametrize(("mode", "axis"), list(zip(COMBINE, itertools.cycle([0, 1]))))
def test_scatter_elements(mode, axis):
    indices = np.array([[0, -1, 2], [0, 2, 2], [1, 2, 0]], "int32")
    targets = [(k % 3, j) if axis == 0 else (i, k % 3) for (i, j), k in np.ndenumerate(indices)]
    assert_matches_torch(
        lambda data, i, updates: topi.scatter_elements(data, i, updates, axis, mode),
        lambda data, i, updates: sequential_scatter(data, targets, updates, mode),
        with_zeros_for(mode, normal(3, 3)),
        indices,
        with_zeros_for(mode, normal(3, 3, seed=1)),
    )


@pytest.mark.parametrize(("mode", "expected"), [("max", [[1], [0, 0]]), ("min", [[0], [0, 1]])])
def test_scatter_ties_go_as_in_max_and_min(mode, expected):
    found = gradients(
        lambda d, i, u: topi.scatter_elements(d, i, u, 0, mode),
        np.ones(1),
        np.array([0, 0]),
        np.ones(2),
    )
    assert [array.tolist() for array in found] == expected


def test_scatter_with_fewer_indices_than_data():
    data, indices, updates = (
        placeholder((3, 3, 4)),
        placeholder((2, 2, 3), "i", "int64"),
        placeholder((2, 2, 3)),
    )
    y = topi.scatter_elements(data, indices, updates, 0)
    values = {indices: np.arange(12).reshape(2, 2, 3) % 3}
    assert adjoint.check_gradients(y, [data, updates], values).checked == 48


def test_missing_rule_names_the_operator_and_the_remedy():
    x = placeholder((3,))
    y = opaque("mystery", topi.exp(x))
    with pytest.raises(adjoint.NotDifferentiableError, match=r"register_gradient\('mystery'\)"):
        adjoint.differentiate(topi.sum(y), [x])


def test_opaque_operator_off_the_path_needs_no_rule():
    x, w = placeholder((3,)), placeholder((3,), "w")
    y = opaque("mystery", topi.exp(x))
    (dw,) = adjoint.differentiate(topi.sum(y * w), [w])
    (dx,) = adjoint.differentiate(topi.sum(adjoint.stop_gradient(y) * x), [x])
    assert_allclose(compiled([x], [dw, dx], [[0, 1, 2]]), [np.exp([0, 1, 2])] * 2)


def test_override_reaches_through_an_opaque_operator():
    x = placeholder((3,))
    y = opaque("mystery", topi.exp(x))
    result = adjoint.differentiate(topi.sum(y), [x], override={y: ([x], lambda y, _, g: [g * y])})
    assert_allclose(compiled([x], result.result, [[0, 1, 2]]), [np.exp([0, 1, 2])])


def test_rule_that_broadcasts_serves_jacobians_and_higher_orders():
    @adjoint.register_gradient("scaled")
    def rule(output, inputs, head):
        a, b = inputs
        return [adjoint.collapse_sum_like(head * b, a), adjoint.collapse_sum_like(head * a, b)]

    a, b, arrays = placeholder((2, 3), "a"), placeholder((3,), "b"), [normal(2, 3), normal(3)]
    y = topi.sin(opaque("scaled", a * b))
    assert adjoint.check_gradients(y, [a, b], order=2).ok
    expected = torch.autograd.functional.jacobian(
        lambda a, b: (a * b).sin(), tuple(map(torch.tensor, arrays))
    )
    for got, want in zip(
        compiled([a, b], adjoint.differentiate(y, [a, b]).result, arrays), expected, strict=True
    ):
        assert_allclose(got, want)


def test_rule_with_an_opaque_backward_cannot_be_batched_for_it():
    adjoint.register_gradient("double")(lambda y, inputs, g: [opaque("double", g + g)])
    x = placeholder((3,))
    with pytest.raises(adjoint.NotDifferentiableError, match="batched=True"):
        adjoint.differentiate(opaque("double", x + x), [x])


def cube_root(x):
    return te.compute(x.shape, lambda i: tirx.call_pure_extern("float64", "cbrt", x[i]), "root")


def test_extern_call():
    with pytest.raises(
        adjoint.NotDifferentiableError, match=r"'root'(?s:.*)register_gradient\('cbrt'\)"
    ):
        gradients(cube_root, np.ones(1))
    adjoint.register_gradient("cbrt")(lambda y, inputs, g: [g / (3 * y * y)])
    assert_matches_torch(cube_root, lambda x: x ** (1 / 3), np.array([0.5, 8]), order=2)


def test_rule_for_an_intrinsic():
    adjoint.register_gradient("tirx.floor")(lambda y, inputs, g: [g])
    assert_array_equal(gradients(lambda x: topi.floor(x * 3), np.ones(2)), [[3, 3]])
