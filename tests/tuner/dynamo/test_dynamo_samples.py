"""PyTorch's own samples of its operators, through the back end: values and gradients.

TE_ADJOINT_SAMPLES=8, with --sweeps, takes up to 8 samples of every operator.
"""

import functools
import os
import random
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import tuner.dynamo

TAKEN = Path(__file__).with_name("taken.txt").read_text().split()
SAMPLES = int(os.environ.get("TE_ADJOINT_SAMPLES", 1))


@functools.cache
def operators():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)  # other tests set some
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def values_and_gradients(function, tensors):
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    results = [y for y in pytree.tree_leaves(function(*leaves)) if isinstance(y, torch.Tensor)]
    learning = [y for y in results if y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    heads = [torch.randn(y.shape, generator=generator).to(y) for y in learning]
    wanted = [x for x in leaves if x.requires_grad]
    if not learning or not wanted:
        return results, []
    return results, torch.autograd.grad(learning, wanted, heads, materialize_grads=True)


def is_taken_and_right(info, sample, at_kinks):
    """With whole numbers for inputs, many elements lie on a kink or in a tie."""
    flat, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [n for n, x in enumerate(flat) if isinstance(x, torch.Tensor)]
    tensors = [flat[n] for n in places]
    if at_kinks:
        tensors = [
            (x / 3).round().detach().requires_grad_() if x.requires_grad else x for x in tensors
        ]
    # This one's own wrapper sets a seed, which torch.compile does not trace.
    is_attention = "scaled_dot_product" in info.name
    operator = torch.nn.functional.scaled_dot_product_attention if is_attention else info.op

    def call(*given):
        filled = dict(zip(places, given, strict=True))
        values = [filled.get(n, x) for n, x in enumerate(flat)]
        args, kwargs = pytree.tree_unflatten(values, structure)
        return pytree.tree_map_only(torch.Tensor, torch.clone, operator(*args, **kwargs))

    try:
        expected = values_and_gradients(call, tensors)
    except (RuntimeError, ValueError):  # whole numbers may lie outside its domain
        return False
    report = tuner.dynamo.Explanation()
    torch.compiler.reset()
    backend = functools.partial(tuner.dynamo.compile_graph, report=report)
    ours = values_and_gradients(torch.compile(call, backend=backend, dynamic=False), tensors)
    if report.left or not report.regions:
        return False
    close = {"rtol": 1e-6, "atol": 1e-7} if dtype_of(info) == torch.float64 else {}
    torch.testing.assert_close(ours[0], expected[0], equal_nan=True, **close)
    assert [y.requires_grad for y in ours[0]] == [y.requires_grad for y in expected[0]]
    if all(y.isfinite().all() for y in expected[0]):
        for mine, theirs in zip(ours[1], expected[1], strict=True):
            finite = theirs.isfinite()  # where PyTorch has 0 * inf, we have 0
            torch.testing.assert_close(mine[finite], theirs[finite], **close)
    return True


def dtype_of(info):
    types = info.supported_dtypes("cpu")
    return next(t for t in (torch.float64, torch.float32, torch.int64) if t in types)


def samples_of(info):
    dtype = dtype_of(info)
    learns = info.supports_autograd and dtype.is_floating_point
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=learns))
    return random.Random(0).sample(samples, len(samples))


# Which of several equal elements these pick is not defined.
TIES_UNDEFINED = {"topk"}


@pytest.mark.parametrize("name", TAKEN)
@pytest.mark.sweep
def test_an_operator_is_pytorchs(name):
    info, taken = operators()[name], 0
    for sample in samples_of(info):
        if is_taken_and_right(info, sample, at_kinks=False):
            taken += 1
            if name not in TIES_UNDEFINED:
                is_taken_and_right(info, sample, at_kinks=True)
        if taken == SAMPLES:
            break
    assert taken
