"""Compiled scans and their gradients, against PyTorch loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scan_programs import (
    ASSOCIATIVE,
    CASES,
    ONLY_FLOAT32,
    TIME_AXES,
    Case,
    derivatives,
    first_rows,
    longer,
)
from schedule_tools import assert_same, call, compiled, plan_of, run
from tvm import te, topi

import adjoint
import schedules
import tuner
from benchmarks.scans import SCANS
from schedules.fusion.scans.sweep import Sweep
from schedules.work import Sizes


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("order", "seed"), [(1, None), (2, 1)])
@pytest.mark.sweep
def test_values_and_gradients_are_pytorchs(name, order, seed):
    exact = seed and name not in ONLY_FLOAT32
    inputs, outputs, arrays, expected = derivatives(
        CASES[name], f"float{64 if exact else 32}", order
    )
    for ours, theirs in zip(run(inputs, outputs, arrays, seed), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9 if exact else 1e-4, atol=1e-9 if exact else 1e-4)


def planned(case, dtype="float32", order=1, **fusion):
    inputs, outputs, arrays, expected = derivatives(case, dtype, order)
    plan = plan_of(inputs, outputs, **fusion)
    function = schedules.build(plan.schedule(), plan.machine)["main"]
    return plan, call(function, plan.program, arrays), expected


def sweeps_of(plan):
    groups = (getattr(task, "group", None) for task in plan.tasks)
    return [group for group in groups if isinstance(group, Sweep)]


def replays(plan):
    return any(timing.turn is not None for sweep in sweeps_of(plan) for timing in sweep.timings)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("two_steps_back", 2),
        ("autoregressive", 1),
        ("two_states", 2),
        ("selective", 2),
        ("cell", 1),
    ],
)
def test_checkpoints_change_no_value(name, order):
    plan, results, expected = planned(longer(name), "float64", order, checkpoints=8)
    assert replays(plan)
    assert_same(results, expected, 1e-10)


@pytest.mark.parametrize("length", [2240, 2243])
@pytest.mark.parametrize("name", ASSOCIATIVE)
def test_an_associative_step_is_cut_into_chunks(name, length):
    plan, results, expected = planned(ASSOCIATIVE[name](length), "float64")
    assert max(sweep.step.extent.value for sweep in sweeps_of(plan)) < 200
    assert_same(results, expected, 1e-10)


def test_a_zero_stays_zero_where_a_chunk_would_overflow():
    x = te.placeholder((4000,), "float64")
    array = np.full(4000, 1e30)
    array[5] = 0
    (product,) = run([x], [topi.cumprod(x)], [array])
    assert product[4] == pytest.approx(1e150) and not product[5:].any()
    array[2000] = np.nan
    (product,) = run([x], [topi.cumprod(x)], [array])
    assert not product[5:2000].any() and np.isnan(product[2000:]).all()


@pytest.mark.parametrize("name", ["two_steps_back", "selective", "cell", "logcumsumexp"])
def test_one_kernel_serves_every_length(name):
    case, length = CASES[name], te.var("length")
    timed = TIME_AXES.get(name, {0: 0})
    inputs = [
        te.placeholder(
            [length if timed.get(n) == d else size for d, size in enumerate(shape)], "float64"
        )
        for n, shape in enumerate(case.shapes)
    ]
    kernel = tuner.compile(*tuner.training_step(inputs, case.formula(*inputs)))
    for steps in 2, 3, 75, 1100:
        *_, arrays, expected = derivatives(longer(name, steps), "float64", 1)
        assert_same(kernel(*arrays), expected, 1e-7)


def test_threads_share_a_large_step():
    case = CASES["two_steps_back"]._replace(shapes=[(6, 40_003), (40_003,)])
    scaled = Case(
        lambda x, c, w: case.formula(x * topi.expand_dims(w, 1), c),
        lambda x, c, w: case.twin(x * w[:, None], c),
        [*case.shapes, (6,)],
    )
    inputs, outputs, arrays, expected = derivatives(scaled, "float32", 1)
    plan = plan_of(inputs, outputs, {"kind": "llvm", "num-cores": 3})
    scans = [task for task in plan.tasks if task.summary.startswith("scan")]
    assert all("T.parallel" in plan.schedule_task(t, t.default()).mod.script() for t in scans)
    function = schedules.build(plan.schedule(), plan.machine)["main"]
    assert_same(call(function, plan.program, arrays), expected, 1e-5)


def step_of(name, *sizes):
    return plan_of(*SCANS[name].step(*sizes))


def test_what_needs_no_carry_stays_outside_the_loop():
    plan = step_of("gated_cell")
    assert [task.summary.split()[0] for task in plan.tasks] == ["scan", "scan", "sum", "sum"]


@pytest.mark.parametrize("size", ["small", "cpu", "large"])
def test_a_selective_scan_needs_less_scratch_than_twice_its_arguments(size):
    plan = step_of("selective_scan", getattr(SCANS["selective_scan"], size))
    arguments = plan.program.inputs + plan.program.outputs
    assert plan.scratch_bytes() < 2 * sum(map(Sizes().bytes, arguments))


def test_a_waves_memory_grows_as_the_root_of_its_steps_and_its_code_not_at_all():
    plans = [step_of("wave", [(64, 64), (64, 64), (steps,)]) for steps in (10_000, 160_000)]
    short, long = (plan.scratch_bytes() for plan in plans)
    assert short < 500 * 64 * 64 * 4 and long < 4.5 * short
    lines = [plan.schedule().mod.script().count("\n") for plan in plans]
    assert lines[1] < 1.2 * lines[0]


def test_running_totals_fuse_with_their_neighbours():
    x = te.placeholder((500, 300))
    assert len(plan_of([x], [topi.exp(topi.cumsum(x * x, 0)) + x]).tasks) == 1


def test_an_index_from_a_state_is_checked():
    links, start = te.placeholder((5,), "int64", "links"), te.placeholder((1,), "int64")

    def follow(node, _):
        return te.compute((1,), lambda i: links[node[i]]), node

    kernel = tuner.compile([links, start], [adjoint.scan(follow, start, length=4)[1]])
    assert kernel(np.array([2, 0, 4, 1, 3]), np.array([0]))[0].ravel().tolist() == [0, 2, 4, 3]
    with pytest.raises(IndexError, match="'links'"):
        kernel(np.array([2, 0, 9, 1, 3]), np.array([0]))


def test_a_read_before_the_first_row_is_refused():
    x, s = te.placeholder((5,), name="x"), te.placeholder((5,), name="s")
    y = te.scan(first_rows(x), te.compute((5,), lambda t: s[t - 2] + x[t], "update"), s)
    with pytest.raises(ValueError, match="'update' reads 'scan' at -1 to 2"):
        tuner.compile([x], [y])


@pytest.mark.parametrize("seed", [None, 1])
def test_chunks_of_a_symbolic_length_end_anywhere(seed):
    x = te.placeholder((2, te.var("n")), "float64")
    program = schedules.Program.from_te([x], [topi.cumsum(x, 1)])
    function = compiled(program, seed)
    for n in (
        0,
        1,
        31,
        32,
        33,
        *(32 * 48 * k + d for k in (1, 8) for d in (-33, -1, 0, 1, 32)),
        300_001,
    ):
        rows = np.random.default_rng(n).standard_normal((2, n))
        np.testing.assert_allclose(call(function, program, [rows])[0], rows.cumsum(1), atol=1e-9)
