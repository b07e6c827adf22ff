"""Masks, ragged loops, scatters and top-k: their values, and the work that they take."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import sparse_programs as programs
from numpy.testing import assert_array_equal
from scan_programs import derivatives
from schedule_tools import assert_same, call, interpreted, plan_of, run
from sparse_programs import ON_A_CPU, ON_EVERY_TARGET
from tvm import te, topi

import adjoint
import schedules
import tuner
from adjoint.ir.expr import Tensor, const
from adjoint.ir.input_ranges import rising
from benchmarks.masked import MASKED
from benchmarks.ragged import RAGGED, segment_max
from schedules.backend import backend_for
from schedules.code.statements import Allocate, Assign, Loop, cell

CASES = ON_EVERY_TARGET | ON_A_CPU


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
@pytest.mark.sweep
def test_values_and_gradients_are_pytorchs(name, seed):
    inputs, outputs, arrays, expected = derivatives(CASES[name], "float64", 1)
    assert_same(run(inputs, outputs, arrays, seed if seed % 2 else None), expected, 1e-10)


@pytest.mark.parametrize("name", ["segment_exp", "csr", "scatter_max", "nearest", "experts"])
def test_second_derivatives(name):
    inputs, outputs, arrays, expected = derivatives(CASES[name], "float64", 2)
    assert_same(run(inputs, outputs, arrays), expected, 1e-10)


def step_of(case, dtype="float32"):
    inputs = case.placeholders(dtype)
    step = tuner.training_step(inputs, case.formula(*inputs))
    head = np.random.default_rng(1).standard_normal(tuple(map(int, step[0][-1].shape)))
    return *step, [*case.arrays(dtype), head.astype(dtype)]


def iterations(case):
    """The turns that all the loops of a training step take, on one thread."""
    inputs, outputs, arrays = step_of(case)
    plan = plan_of(inputs, outputs, {"kind": "llvm", "num-cores": 1})
    counter = Tensor("turns", (), "int64")
    turns = cell(counter, const(0))

    def counted(statement):
        parts = {
            field: [*map(counted, getattr(statement, field))]
            for field in ("body", "otherwise")
            if hasattr(statement, field)
        }
        if isinstance(statement, Loop):
            parts["body"].append(Assign([(turns, turns + 1)]))
        return dataclasses.replace(statement, **parts)

    program = dataclasses.replace(plan.program, outputs=(*plan.program.outputs, counter))
    body = [Assign([(turns, const(0))]), counted(Allocate([], plan.lower({})))]
    tensors = program.inputs + program.outputs
    function = backend_for(plan.machine).function(plan.machine, tensors, [], body)
    return int(
        call(schedules.build(function.schedule(), plan.machine)["main"], program, arrays)[-1]
    )


def even_segments(kind, n):
    return programs.segments(
        kind, np.arange(n) * 4, np.arange(n) * 4 + 6 - 2 * (np.arange(n) == n - 1), 4 * n
    )


LINEAR = {
    "window": lambda n: programs.attention("window", n=n, heads=1),
    "window_by_where": lambda n: programs.attention("both_sides", "where", n, heads=1),
    "blocks": lambda n: programs.attention("blocks", "large_fill", n, heads=1),
    "documents": lambda n: programs.documents(np.arange(n) // 20),
    "segment_exp": lambda n: even_segments("exp", n),
    "csr": lambda n: programs.csr(n, 5 * n),
    "scatter_max": lambda n: programs.scattered(te.max, None, None, n, 5 * n),
}


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.sweep
def test_work_grows_with_the_size_and_not_with_its_square(name):
    small, large = (iterations(LINEAR[name](n)) for n in (480, 4800))
    assert large < 25 * small  # the tiles differ; dense loops would take 100 times as many turns


def test_lengths_save_their_share_of_the_work():
    full, quarter = (iterations(programs.lengths([n], 512)) for n in (512, 128))
    assert quarter < 0.35 * full


@pytest.mark.parametrize("form", programs.FORMS)
def test_every_form_of_a_mask_reaches_each_stage_of_the_chain(form):
    inputs, outputs, _ = step_of(programs.attention(form=form, n=2048))
    nests = [nest for task in plan_of(inputs, outputs).tasks for nest in task.group.nests]
    square = [nest for nest in nests if sum(a.extent.equals(2048) for a in nest.axes) == 2]
    assert len(square) >= 8 and not any(nest.where.is_const for nest in square)


@pytest.mark.parametrize("form", ["if_then_else", "large_fill", "bias"])
def test_what_is_not_finite_spreads_as_in_the_dense_formula(form):
    def rows_with_no_key(q, k, v):
        return programs.FORMS[form](programs.masked.dots(q, k), v, lambda i, j: j < i)

    case = programs.attention(n=24, heads=1)._replace(formula=rows_with_no_key)
    inputs, outputs, arrays = step_of(case)
    results = run(inputs, outputs, arrays)
    assert_same(results, interpreted(inputs, outputs, arrays), 1e-5)
    assert np.isnan(results[0][0, 0]).all() == (form != "large_fill")

    inputs, outputs, arrays = step_of(programs.attention(form=form, n=24, heads=1))
    kernel = tuner.compile(inputs, outputs)
    for which in range(4):
        for bad in math.nan, -math.inf:
            spoilt = [array.copy() for array in arrays]
            spoilt[which][0, 20, 3] = bad
            assert_same(kernel(*spoilt), interpreted(inputs, outputs, spoilt), 1e-5)


def test_numbers_that_are_not_sorted_still_mask():
    inputs, outputs, arrays, expected = derivatives(
        programs.documents(programs.ids(140, 5)), "float64", 1
    )
    assert_same(run(inputs, outputs, arrays), expected, 1e-10)


def test_one_kernel_serves_every_length_and_number_of_segments():
    n, rows, edges = te.var("n"), te.var("rows"), te.var("edges")
    shapes = {"window": [(1, n, 16)] * 3, "csr": [(rows, 11), (edges,), (edges,), (rows + 1,)]}
    sized = {
        "window": lambda n: programs.attention("window", n=n, heads=1),
        "csr": lambda n: programs.csr(n, 3 * n),
    }
    for name, symbolic in shapes.items():
        inputs = [
            te.placeholder(s, x.dtype)
            for s, x in zip(symbolic, CASES[name].placeholders(), strict=True)
        ]
        kernel = tuner.compile(*tuner.training_step(inputs, CASES[name].formula(*inputs)))
        for size in 1, 7, 200:
            *_, arrays, expected = derivatives(sized[name](size), "float64", 1)
            assert_same(kernel(*arrays), expected, 1e-7)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_offsets_outside_the_tensor_are_an_error(dtype):
    x, offsets = te.placeholder((50, 3), name="x"), te.placeholder((4,), dtype, "offsets")
    kernel = tuner.compile(*tuner.training_step([x, offsets], segment_max(x, offsets)))
    values, head = np.ones((50, 3), "float32"), np.ones((3, 3), "float32")
    for bad in (
        [0, 5, 9, 51],
        [-1, 5, 9, 50],
        [0, np.iinfo(dtype).max, 9, 50],
        [np.iinfo(dtype).min, 1, 2, 3],
    ):
        with pytest.raises(
            IndexError, match="'largest' reduces over a range that reaches outside 'x'"
        ):
            kernel(values, np.array(bad, dtype), head)
    largest, gradient = kernel(values, np.array([0, 0, 9, 50], dtype), head)
    assert largest[:, 0].tolist() == [-math.inf, 1, 1]
    assert np.flatnonzero(gradient[:, 0]).tolist() == [0, 9]


def test_a_column_is_checked_only_inside_the_ranges():
    inputs, outputs, arrays = step_of(programs.csr())
    kernel = tuner.compile(inputs, outputs)
    arrays[2] = np.append(arrays[2][:-1], 99)
    with pytest.raises(IndexError):
        kernel(*arrays)
    arrays[3] = np.minimum(arrays[3], 149)
    assert np.isfinite(kernel(*arrays)[0]).all()


def test_ties_and_nans_in_a_scattered_maximum():
    x, ids = te.placeholder((12,)), te.placeholder((12,), "int64")
    k = te.reduce_axis((0, 12))
    step = tuner.training_step(
        [x, ids], te.compute((9,), lambda n: te.max(x[k], k, where=ids[k] == n))
    )
    values = np.array([1, 3, 3, 5, math.nan, math.nan, -math.inf, -math.inf, 0, 0, 0, 0], "float32")
    rows = np.array([0, 0, 0, 1, 1, 1, 2, 2, 4, 4, 4, 4])
    largest, gradient = run(*step, [values, rows, np.ones(9, "float32")])
    assert_array_equal(largest[:5], [3, math.nan, -math.inf, -math.inf, 0])
    assert np.flatnonzero(gradient).tolist() == [1, 4, 6, 8]


def test_rows_that_pick_no_expert_are_zero():
    x, w, picks = programs.experts().placeholders("float32")
    k = te.reduce_axis((0, x.shape[1]))
    y = te.compute((150, 35), lambda n, o: te.sum(x[n, k] * adjoint.or_zero(w[picks[n], k, o]), k))
    step = tuner.training_step([x, w, picks], y)
    *_, arrays = step_of(programs.experts())
    arrays[2] = programs.ids(150, 6) - 2
    assert any(t.name == "routed" for task in plan_of(*step).tasks for t in task.group.outputs)
    assert_same(run(*step, arrays), interpreted(*step, arrays), 1e-5)


def awkward_rows(dtype, length=75):
    rows = np.random.default_rng(0).integers(-4, 4, (11, length)).astype(dtype)
    if "float" in dtype:
        rows[1, ::7], rows[2], rows[3], rows[4], rows[5, 3:] = (
            math.nan,
            math.inf,
            -math.inf,
            math.nan,
            math.nan,
        )
    return rows


@pytest.mark.parametrize(
    ("dtype", "k", "seed"),
    [("float32", 5, None), ("float32", 6, 1), ("int64", 2, 2), ("float16", 3, 3)],
)
@pytest.mark.parametrize("ascending", [False, True])
def test_top_k_puts_nan_highest_and_the_first_of_a_tie_first(dtype, k, seed, ascending):
    x, rows = te.placeholder((11, 75), dtype), awkward_rows(dtype)
    values, positions = run([x], topi.topk(x, k, is_ascend=ascending), [rows], seed)
    keys = np.nan_to_num(rows.astype("float64"), nan=2e9, posinf=1e9, neginf=-1e9)
    expected = np.argsort(keys if ascending else -keys, kind="stable")[:, :k]
    assert_array_equal(positions, expected)
    assert_array_equal(values, np.take_along_axis(rows, expected, 1))


def test_top_k_of_too_few_is_refused():
    x = te.placeholder((4,), name="x")
    with pytest.raises(ValueError, match="5 of the 4 in 'x'"):
        tuner.compile([x], topi.topk(x, 5))


@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_topis_positions_are_numpys(name):
    x, rows = te.placeholder((11, 75)), awkward_rows("float32")
    results = [getattr(topi, name)(x, 1, select_last_index=last) for last in (False, True)]
    kinds = {
        w.reducer.kind
        for t in plan_of([x], results).tasks
        for n in t.group.nests
        for w in n.writes
        if w.reducer
    }
    first, last = run([x], results, [rows])
    assert kinds == {name}
    assert_array_equal(first, getattr(np, name)(rows, 1))
    assert_array_equal(last, 74 - getattr(np, name)(rows[:, ::-1], 1))


def scratch_of(workload, shapes):
    return plan_of(*workload.step(shapes)).scratch_bytes()


def test_scratch_is_linear_in_the_length():
    for n in 8192, 81920, 819200:
        arguments = 8 * (2 * n * 64 * 4)
        assert scratch_of(MASKED["window_attention"], [(2, n, 64)] * 3) < 2 * arguments
    assert scratch_of(RAGGED["nearest_eight"], [(50_000, 3)] * 2) < 50_000 * 1000
    assert scratch_of(MASKED["linear_cross_entropy"], None) < 2048 * 32000 * 4 / 4


def test_compile_names_a_gradient_that_is_far_costlier_than_its_forward_pass():
    either = te.comm_reducer(lambda a, b: a + b - a * b, lambda dtype: te.const(0, dtype))

    def step(length):
        x, k = te.placeholder((8, length)), te.reduce_axis((0, length))
        return tuner.training_step([x], te.compute((8,), lambda i: either(x[i, k], k), "noisy_or"))

    with pytest.warns(tuner.CostWarning, match="'noisy_or_(before|after)' takes about"):
        tuner.compile(*step(3000))
    with warnings.catch_warnings(action="error"):
        tuner.compile(*step(30))


@pytest.mark.parametrize("name", ["documents", "csr"])
@pytest.mark.sweep
def test_tuning_draws_sorted_offsets_and_keeps_the_values(name):
    inputs, outputs, arrays, expected = derivatives(CASES[name], "float32", 1)
    program = schedules.Program.from_te(inputs, outputs)
    assert rising(program.inputs, program.stages) == {program.inputs[3]}
    kernel = tuner.tune(inputs, outputs, trials=4, workers=1)
    assert not kernel.tuning.failures
    assert_same(kernel(*arrays), expected, 1e-4)
