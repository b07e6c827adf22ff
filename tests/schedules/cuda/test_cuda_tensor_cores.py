"""Tensor-core kernels give PyTorch's values and gradients, under any config."""

import random

import numpy as np
import pytest
from cuda_tools import emulator_for, needs_emulator, plan_of
from tensor_programs import CHAINS, CONTRACTIONS, MATCHING, errors, expected, step_of
from tvm import te, topi

from adjoint.ir.expr import numpy_dtype
from schedules.cuda.task import ChainTask
from schedules.cuda.tensor.lowering import epilogue
from schedules.cuda.tensor.planning.passes import TensorPasses

CASES = CHAINS | CONTRACTIONS
# Of a result's length. Rounding it to 16 bits alone costs a quarter of this.
TOLERANCE = {"bfloat16": 6e-3, "float16": 8e-4, "float32": 1e-6, "float64": 1e-13}


@pytest.fixture
def no_second_try(monkeypatch):
    """A kernel that made NaN by mistake would otherwise hide it, by summing again."""
    monkeypatch.setattr(epilogue, "reduced", lambda *_: [])


def drawn_configs(plan, seed):
    rng = random.Random(seed)
    configs = {task.key: task.sample(rng) for task in plan.tasks if isinstance(task, ChainTask)}
    print(*configs.values(), sep="\n")
    return configs


def assert_right(case, dtype, target, function_for, seed=None):
    inputs, outputs, arrays = step_of(case, dtype)
    plan = plan_of(inputs, outputs, target)
    results = function_for(plan, {} if seed is None else drawn_configs(plan, seed))(arrays)
    assert max(errors(results, expected(case, arrays))) < TOLERANCE[dtype]
    return plan


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_a_step_under_the_default_configs(device, name, no_second_try):
    plan = assert_right(CASES[name], "bfloat16", *device)
    chains = [task.chain for task in plan.tasks if isinstance(task, ChainTask)]
    assert len(chains) >= 2 and all(bool(chain.products) == (name in CHAINS) for chain in chains)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
@pytest.mark.sweep
def test_a_step_under_random_configs(device, name, seed, dtype, no_second_try):
    assert_right(CASES[name], dtype, *device, 2 * seed + (dtype == "float16"))


@pytest.mark.parametrize(
    ("seed", "name"),
    list(enumerate(["causal", "deep", "cross", "classifier", "hidden_layer", "relative"])),
)
@pytest.mark.sweep
def test_a_float32_chain_keeps_all_its_bits(device, name, seed, no_second_try):
    plan = assert_right(CASES[name], "float32", *device, seed)
    assert any(isinstance(task, ChainTask) for task in plan.tasks)


@needs_emulator
@pytest.mark.parametrize(
    ("name", "arch"), [("cross", "sm_75"), ("odd", "sm_75"), ("cross", "sm_86")]
)
def test_older_gpus(name, arch, no_second_try):
    plan = assert_right(CASES[name], "float16", {"kind": "cuda", "arch": arch}, emulator_for)
    assert sum(isinstance(task, ChainTask) for task in plan.tasks) >= 3


@pytest.mark.parametrize("name", ["aligned", "convolution"])
def test_float32_products_use_tensor_cores_only_when_asked(device, name):
    (target, function_for), (inputs, outputs, arrays) = device, step_of(CASES[name], "float32")
    assert not any(isinstance(task, ChainTask) for task in plan_of(inputs, outputs, target).tasks)

    plan = plan_of(inputs, outputs, "cuda+tf32" if target == "cuda" else target | {"tf32": True})

    assert sum(isinstance(task, ChainTask) for task in plan.tasks) == 3
    assert max(errors(function_for(plan)(arrays), expected(CASES[name], arrays))) < 2**-15


def test_a_float32_operand_beside_a_bfloat16_one_is_not_rounded(run):
    x, w = te.placeholder((32, 40)), te.placeholder((40, 24), "bfloat16")
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal((32, 40), "f4"),
        rng.standard_normal((40, 24)).astype(numpy_dtype("bfloat16")),
    )
    results = run([x, w], [topi.matmul(x, topi.cast(w, "float32"))], [a, b])
    assert max(errors(results, [a.astype("f8") @ b.astype("f8")])) < TOLERANCE["float32"]


def test_sums_are_accumulated_in_float32(run):
    a, b = te.placeholder((32, 4096), "float16"), te.placeholder((4096, 32), "float16")
    arrays = [np.ones((32, 4096), "f2"), np.ones((4096, 32), "f2")]
    (result,) = run([a, b], [topi.matmul(a, b)], arrays)
    np.testing.assert_array_equal(result, 4096)  # a float16 sum would stop at 2048


@pytest.mark.parametrize("spread", [1, 6])
def test_attention_is_within_twice_the_error_of_pytorchs_fused_kernel(device, spread):
    import torch

    (target, function_for), case = device, CHAINS["deep"]
    inputs, outputs, arrays = step_of(case, "bfloat16")
    arrays[:2] = [(array.astype("f4") * spread).astype(array.dtype) for array in arrays[:2]]
    place = "cuda" if target == "cuda" else "cpu"
    *qkv, head = (torch.from_numpy(a.astype("f4"))[None].to(place, torch.bfloat16) for a in arrays)
    fused = torch.nn.functional.scaled_dot_product_attention(
        *(x.requires_grad_() for x in qkv), is_causal=True
    )
    theirs = [
        x[0].detach().float().cpu().numpy() for x in (fused, *torch.autograd.grad(fused, qkv, head))
    ]

    ours, right = function_for(plan_of(inputs, outputs, target))(arrays), expected(case, arrays)

    assert all(a <= 2 * b for a, b in zip(errors(ours, right), errors(theirs, right), strict=True))


def test_distances_between_near_points_far_from_the_origin(run):
    case = CHAINS["soft_nearest"]
    inputs, outputs, (x, y, *others) = step_of(case, "bfloat16")
    x[:, 0] = y[:, 0] = 3000
    y[:50] = x[:50]
    arrays = [x, y, *others]
    assert max(errors(run(inputs, outputs, arrays), expected(case, arrays))) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (
            CHAINS["classifier"]._replace(arguments=[(550, 264), (500, 264), np.arange(550) % 500]),
            "bfloat16",
        ),
        (CHAINS["soft_nearest"]._replace(arguments=[(300, 16), (260, 16), (260,)]), "float32"),
        (CHAINS["causal"], "float64"),
        (MATCHING, "float64"),
    ],
    ids=["deep", "distances", "float64", "diagonal"],
)
def test_a_plane_that_no_chain_serves_is_computed_in_slabs(device, case, dtype, monkeypatch):
    monkeypatch.setattr(TensorPasses, "slab_bytes", 1)
    monkeypatch.setattr(
        "schedules.fusion.pipeline._largest_scratch",
        lambda *_: 600_000 if dtype == "bfloat16" else 2**17,
    )
    plan = assert_right(case, dtype, *device)
    assert any("slabs of" in task.summary for task in plan.tasks)
