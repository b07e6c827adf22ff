"""What we use of TVM and PyTorch beyond their documentation. An upgrade fails here first."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import te, tirx, topi

from adjoint.ir.tvm import private
from schedules.gpus import architectures
from tuner.host import private_torch

ROOT = Path(__file__).parent.parent
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("adjoint", "schedules", "tuner")
    for path in (ROOT / package).rglob("*.py")
}


def test_only_two_files_use_private_names():
    pattern = r"_ffi_api|__chandle__|get_global_func|torch\._|\._C\b|\._cdata|_current_level"
    users = {name for name, text in SOURCES.items() if re.search(pattern, text)}
    assert users == {"adjoint/ir/tvm/private.py", "tuner/host/private_torch.py"}


def test_only_the_host_package_rebinds_a_global():
    for name, text in SOURCES.items():
        if any(isinstance(node, ast.Global) for node in ast.walk(ast.parse(text))):
            assert name.startswith("tuner/host/")


@pytest.mark.parametrize("name", private.FUNCTIONS)
def test_tvm_has_the_function(name):
    if name == "load_cuda" and not architectures():
        pytest.skip("it needs a CUDA driver; the tests on the mock driver call it")
    assert callable(private.function(name))


def test_tvm_builds_operations_from_their_parts():
    x = te.placeholder((3,), name="x")
    doubled, summed = (x * 2).op, topi.cumsum(x).op
    (twin,) = private.compute_op("twin", "tag", doubled.axis, doubled.body)
    assert (twin.name, twin.op.tag, twin.op.input_tensors[0].name) == ("twin", "tag", "x")
    (twin,) = private.extern_like(summed, "twin", [te.placeholder(x.shape, name="y")])
    assert twin.op.input_tensors[0].name == "y"


def test_tvm_nodes_have_addresses_and_tensors_have_views():
    total = tirx.Var("a", "int32") + tirx.Var("b", "int32")
    assert private.address_of(total.a) == private.address_of(total.a) != private.address_of(total.b)
    ones = tvm.runtime.tensor(np.ones((2, 2), "float32"))
    assert private.view(ones, [4], "uint32").numpy().tolist() == [0x3F800000] * 4


def test_pytorch_counts_the_holders_of_a_storage():
    storage = torch.UntypedStorage(4)
    assert private_torch.holders(storage) == 1
    tensor = torch.empty(0).set_(storage)
    assert private_torch.holders(storage) == 2, tensor


def test_pytorch_tells_its_modes():
    assert not private_torch.is_autocast_on() and not private_torch.is_transforming()
    with torch.autocast("cpu"), torch.autograd.forward_ad.dual_level():
        assert private_torch.is_autocast_on() and private_torch.is_transforming()
    x = torch.ones(1, requires_grad=True)
    with private_torch.below_autograd():
        assert not (x * 2).requires_grad


def test_pytorch_tells_of_transforms_and_of_a_symbols_value():
    told = []

    def note(x):
        told.append((private_torch.is_transforming(), private_torch.hint_of(x.shape[0])))
        return x

    torch.vmap(note)(torch.ones(2, 3))
    make_fx(note, tracing_mode="symbolic")(torch.ones(5))
    assert told == [(True, 3), (False, 5)]


def test_pytorch_exports_its_threads():
    assert all(map(private_torch.c_function, ["torch_parallel_for", "torch_get_num_threads"]))


def test_pytorch_describes_its_operators():
    softplus, x = torch.ops.aten.softplus.default, torch.ones(1)
    assert private_torch.in_schema_order(softplus, [x], {"threshold": 5}) == [x, 1, 5]
    torch.testing.assert_close(private_torch.decomposition_of(softplus)(x), softplus(x))
    assert hasattr(private_torch.dispatch_mode(), "__torch_dispatch__")


def test_torch_compiles_graph_tells_of_buffers_writes_and_modes():
    told = {}

    def backend(module, _):
        nodes = list(module.graph.nodes)
        inputs = {private_torch.source_name(n): n for n in nodes if n.op == "placeholder"}
        examples = {name: node.meta["example_value"] for name, node in inputs.items()}
        told["buffers"] = [name for name in inputs if private_torch.is_buffer(inputs[name])]
        told["written"] = [name for name in inputs if private_torch.was_written(examples[name])]
        told["reshaping"] = [n.target for n in nodes if private_torch.changes_a_shape(n)]
        with private_torch.tracing(module.graph):
            told["modes"] = sum(map(private_torch.applied_mode_change, nodes))
            assert private_torch.is_plain_fake(examples["x"] + torch.ones(2))
        return module.forward

    class Counting(torch.nn.Module):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu"):
                self.calls.add_(1)
            return (x * 2).unsqueeze_(0)

    module = Counting()
    module.register_buffer("calls", torch.zeros(()))
    torch.compile(module, backend=backend, fullgraph=True)(torch.ones(2).add_(1))
    assert told == {
        "buffers": ["calls"],
        "written": ["calls"],
        "reshaping": ["unsqueeze_"],
        "modes": 4,
    }
