"""The expression layer simplifies, bounds, imports and exports without changing any value."""

import operator
import pickle
import random

import numpy as np
import pytest
from gradient_tools import compiled, placeholder
from numpy.testing import assert_allclose, assert_array_equal
from random_programs import random_program
from tvm import te, tirx

from adjoint.graph import Graph
from adjoint.ir import build, index
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import FALSE, TRUE, Tensor, axis, const, scalar, size
from adjoint.ir.text import format_expr
from adjoint.ir.tvm.from_te import Importer

N = size("n")
AXES = [axis("i", 7), axis("j", 4), axis("k", 12), axis("s", N)]


def random_index(rng, grid, depth):
    """An expression, and its values computed without simplifying anything."""
    if depth == 0:
        leaf = rng.choice([*grid, const(rng.randint(-5, 9))])
        return leaf, np.asarray(grid.get(leaf, leaf.value))
    (a, x), (b, y) = (random_index(rng, grid, rng.randrange(depth)) for _ in range(2))
    c = rng.choice([1, 2, 3, 4, 6, 8, -3])
    return rng.choice(
        [
            (a + b, x + y),
            (a * c + b, x * c + y),
            (a - b, x - y),
            (a * b, x * y),
            (a // c, x // c),
            (a % c, x % c),
            ((a * N + b) // N, (x * grid[N] + y) // grid[N]),
            ((a * N + b) % N, (x * grid[N] + y) % grid[N]),
            (a // c * c + a % c + b, x + y),
            (build.minimum(a, b), np.minimum(x, y)),
            (build.maximum(a, c), np.maximum(x, c)),
            (build.select((a < b) & (b <= c), a, b), np.where((x < y) & (y <= c), x, y)),
            (
                build.select(build.eq(a * 2, b) | ~(a >= c), a, c),
                np.where((x * 2 == y) | (x < c), x, c),
            ),
        ]
    )


@pytest.mark.parametrize("n", [1, 2, 5])
def test_index_arithmetic_keeps_values_and_bounds_hold(n):
    rng = random.Random(n)
    grid = dict(zip(AXES, np.indices((7, 4, 12, n), sparse=True), strict=True)) | {N: n}
    for _ in range(400):
        expr, expected = random_index(rng, grid, 4)
        bounds = [index.extreme(expr, upper) for upper in (False, True)]
        found, lowest, highest = evaluate([expr, *bounds], grid)
        assert np.all(found == expected), expr
        assert max(expr.lo, lowest) <= expected.min() <= expected.max() <= min(expr.hi, highest), (
            expr
        )


def test_normal_forms():
    i, j, k, s = AXES
    assert i + j - i is j
    assert (i * 4 + j) // 4 is i
    assert k // 5 * 5 + k % 5 is k
    assert (i * N + s) % N is s
    assert (s < N) is TRUE
    assert (i < 3) & (i >= 3) is FALSE
    assert (i < 5) & (i < 3) is (i < 3)


def test_floats_keep_their_special_values():
    x = scalar("x", "float32")
    for expr in (x * 0, x - x, x / x, (x + 1) - x, build.maximum(x, 0) * 0):
        assert np.isnan(evaluate([expr], {x: np.inf})[0])
    assert const(0.0, "float32") is not const(-0.0, "float32")


def test_expressions_survive_pickling_as_the_same_object():
    expr = (AXES[0] * 3 + AXES[3]) // 2
    assert pickle.loads(pickle.dumps(expr)) is expr


@pytest.mark.parametrize("compare", [operator.lt, operator.ge, build.eq])
def test_comparisons_of_loaded_integers_do_not_overflow(compare):
    data, values = Tensor("d", (const(2),), "int64"), np.array([-(2**63), 2**63 - 1])
    (found,) = evaluate([compare(data[0], data[1])], {data: values})
    assert found == (compare is operator.lt)


def test_equal_constants_of_different_types_stay_apart():
    x = placeholder((2,))
    condition = te.if_then_else(x[0] > 0, x[1] > 0, tirx.const(False, "bool"))
    assert format_expr(Importer().expr(condition, {})) == "x[0] > 0.0 and x[1] > 0.0"


def test_selects_in_comparisons_are_bracketed():
    i, j, *_ = AXES
    assert format_expr(build.select(i < 2, i, j) >= 1) == "(i if i <= 1 else j) >= 1"


@pytest.mark.parametrize("seed", range(12))
def test_import_then_export_is_right_under_plain_tvm(seed):
    program, graph = random_program(random.Random(seed)), Graph()
    for stage in graph.stages_behind([program.output]):
        graph.exporter.stage(stage)
    output = graph.export(graph.tensor(program.output))
    assert output.op != program.output.op
    (found,) = compiled(program.inputs, [output], program.arrays)
    assert_allclose(found, program.reference(*program.arrays), rtol=1e-9, atol=1e-9)


def test_nested_divisions_of_negative_numbers_compile():
    def wobble(i):
        return (-i) // 2 - (-((-i) % 2)) // 2

    graph = Graph()
    y = graph.compute("y", (const(14),), lambda i: build.select(wobble(*i) >= -6, wobble(*i), 9))
    expected = [wobble(i) if wobble(i) >= -6 else 9 for i in range(14)]
    assert_array_equal(compiled([], [graph.export(y)], []), [expected])


def test_lazy_conditions_come_back_from_tvm_unchanged():
    graph = Graph()
    x = graph.tensor(placeholder((2,)))
    a, b = x[0] > 0, x[1] > 0
    for condition in (a & b, ~a & b, a | b, ~a | ~b):
        assert graph.importer.expr(graph.exporter.expr(condition, {}), {}) is condition


def test_large_indices_are_exported_in_64_bits():
    graph = Graph()
    squares = graph.compute("y", (const(3),), lambda i: (i[0] * 2**30 + 5) * (i[0] + 1) // 7)
    expected = [(i * 2**30 + 5) * (i + 1) // 7 for i in range(3)]
    assert_array_equal(compiled([], [graph.export(squares)], []), [expected])
