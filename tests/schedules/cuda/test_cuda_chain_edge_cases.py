"""Chains at infinities, empty rows and symbolic sizes give what the formula does."""

import math

import numpy as np
import pytest
from cuda_tools import plan_of
from schedule_tools import assert_same, interpreted
from tensor_programs import CHAINS, CONTRACTIONS, errors, expected, mixed, qkv, step_of
from tvm import te, topi

import adjoint
from adjoint.ir.expr import numpy_dtype
from benchmarks import masked
from tuner.autograd.passes import Pass

SHORT = CHAINS["causal"]._replace(arguments=qkv(1, 70))


def assert_as_written(run, inputs, outputs, arrays, seed=None):
    results, answers = run(inputs, outputs, arrays, seed), interpreted(inputs, outputs, arrays)
    tolerance = 1e-5 if arrays[0].dtype == "f4" else 3e-2
    assert_same(*([x.astype("f4") for x in each] for each in (results, answers)), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("argument", "value"), [(0, math.nan), (1, -math.inf), (2, math.inf), (3, math.inf)]
)
@pytest.mark.sweep
def test_a_value_that_is_not_finite_reaches_even_masked_places(run, argument, value, dtype):
    inputs, outputs, arrays = step_of(SHORT, dtype)
    arrays[argument][0, 66, 3] = value
    assert_as_written(run, inputs, outputs, arrays)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", ["convolution", "triangular", "gated"])
@pytest.mark.sweep
def test_padding_and_guards_keep_an_infinity_from_spreading(run, name, seed):
    inputs, outputs, arrays = step_of(CONTRACTIONS[name], "float16")
    arrays[1].flat[-1], arrays[-1][-1] = math.inf, 0
    assert_as_written(run, inputs, outputs, arrays, seed)


def test_a_row_that_its_own_condition_leaves_empty_sums_to_zero(run):
    def forward(q, k, v):
        s, j = masked.dots(q, k), te.reduce_axis((0, 70))
        top = te.compute((1, 70), lambda h, i: te.max(s[h, i, j], j, where=j < i - 3))
        e = te.compute(s.shape, lambda h, i, j: te.exp(s[h, i, j] - top[h, i]))
        total = te.compute(top.shape, lambda h, i: te.sum(e[h, i, j], j, where=j < i - 3))
        return te.compute(
            v.shape,
            lambda h, i, d: te.sum(e[h, i, j] / total[h, i] * v[h, j, d], j, where=j < i - 3),
        )

    inputs, outputs, arrays = step_of(SHORT._replace(forward=forward), "float32")
    assert_as_written(run, inputs[:3], outputs[:1], arrays[:3])


@pytest.mark.parametrize("fill", [-math.inf, -1e9, -3e38])
def test_a_bias_that_rules_out_the_first_tiles_or_a_whole_row(run, fill):
    def forward(q, k, v, bias):
        return mixed(topi.nn.softmax(masked.dots(q, k) + bias), v)

    case = SHORT._replace(forward=forward, arguments=[*qkv(1, 70, 16, 300), (70, 300)])
    inputs, outputs, arrays = step_of(case, "bfloat16")
    arrays[3][:, :270] = arrays[3][5] = fill
    assert_as_written(run, inputs[:4], outputs[:1], arrays[:4])


def test_documents_that_are_not_sorted(run):
    def forward(q, k, v, document):
        return masked.attend(masked.dots(q, k), v, lambda i, j: document[i] == document[j])

    case = SHORT._replace(forward=forward, arguments=[*qkv(1, 140), np.arange(140) % 3])
    assert_as_written(run, *step_of(case, "bfloat16"))


def test_one_kernel_serves_every_length(device):
    target, function_for = device
    head = te.placeholder((te.var("heads"), te.var("n"), 16), "bfloat16")
    inputs = [te.placeholder(head.shape, "bfloat16") for _ in range(3)]
    output = masked.causal_attention(*inputs)
    plan = plan_of([*inputs, head], [output, *adjoint.differentiate(output, inputs, head)], target)
    assert sum(task.summary.startswith("chain") for task in plan.tasks) == 3
    function = function_for(plan)

    assert function([np.zeros((2, 0, 16), numpy_dtype("bfloat16"))] * 4)[0].shape == (2, 0, 16)
    for heads, length in (2, 3), (1, 131):
        case = SHORT._replace(arguments=qkv(heads, length))
        arrays = step_of(case, "bfloat16")[2]
        assert max(errors(function(arrays), expected(case, arrays))) < 1e-2


def test_a_backward_pass_of_its_own_matches_the_forward_one_at_large_scores(run, monkeypatch):
    """Scores near 100 have steps of 0.5 in bfloat16, which a saved maximum would bring in."""
    monkeypatch.setattr("tuner.autograd.passes._SMALL", 0)  # or the scores themselves are saved
    (*inputs, _), (output, *_), arrays = step_of(SHORT, "bfloat16")
    arrays[:2] = [(array.astype("f4") + 5).astype(array.dtype) for array in arrays[:2]]
    forward = Pass(inputs, [output])
    backward = forward.backward((2,), (0,))
    saved = forward.worth_saving(backward, on_gpu=True)

    kept = run(inputs, [output, *saved], arrays[:3])[1:]
    results = run(
        [*inputs, *saved, backward.inputs[-1]], backward.outputs, [*arrays[:3], *kept, arrays[3]]
    )

    assert errors(results, expected(SHORT, arrays)[3:])[0] < 6e-3
