"""Export, pickles and DistributedDataParallel, with processes of their own."""

import copy
import importlib
import pickle
import sys

import pytest
import torch
from tuning_helpers import run_python
from tvm import te

import adjoint
import tuner

SOURCE = """
import torch, tuner
from tvm import te, topi

GAIN = 0.25

def gap(a, b):
    return te.abs(a - b) * GAIN

@tuner.pytorch.op
def distance(x, centres):
    k = te.reduce_axis((0, x.shape[2]))
    shape = x.shape[0], x.shape[1], centres.shape[0]
    far = te.compute(shape, lambda n, i, j: te.sum(gap(x[n, i, k], centres[j, k]), k))
    return topi.cumsum(far, 1)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.distance = torch.nn.Linear(4, 6), distance
        self.centres = torch.nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        return self.distance(self.linear(x), self.centres).tanh()
"""


def plain(model, x):
    far = (model.linear(x)[:, :, None] - model.centres).abs().sum(3) / 4
    return far.cumsum(1).tanh()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its source is where no other process looks."""
    (tmp_path / "users_model.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    yield importlib.import_module("users_model").Model()
    del sys.modules["users_model"]


def test_an_exported_model_and_a_pickled_operator_run_without_their_source(model, tmp_path):
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = torch.export.export(model, (torch.randn(2, 5, 4),), dynamic_shapes=[dims])
    torch.export.save(exported, tmp_path / "model.pt2")
    x = torch.randn(7, 3, 4, requires_grad=True)
    y, hidden = plain(model, x), model.linear(x).detach()
    expected = x.detach(), y.detach(), torch.autograd.grad(y.sum(), x)[0]
    saved = expected, model.distance, hidden, model.centres.detach()
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))

    printed = run_python(
        f"""
import pickle, torch, tuner.pytorch
loaded = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
(x, y, gradient), distance, *arguments = pickle.load(open({str(tmp_path / "saved")!r}, "rb"))
ours = loaded(x.requires_grad_())
torch.testing.assert_close([ours, *torch.autograd.grad(ours.sum(), x)], [y, gradient])
torch.testing.assert_close(distance(*arguments).tanh(), y)
print(tuple(loaded(torch.randn(1, 9, 4)).shape))
""",
        prelude="",
    )
    assert printed == "(1, 9, 3)\n"


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_can_be_decomposed_and_compiled(model, strict):
    dims = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(
        model, (torch.randn(2, 5, 4),), dynamic_shapes=[dims], strict=strict
    )
    lowered = exported.run_decompositions()
    assert "te_adjoint.run" in str(lowered.graph) and "te_adjoint.op_" not in str(lowered.graph)
    x = torch.randn(6, 5, 4)
    compiled = torch.compile(lowered.module(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), plain(model, x))


def test_copies_in_one_process_share_the_operator(model):
    x = torch.randn(2, 5, 4)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.distance is model.distance
        torch.testing.assert_close(twin(x), plain(model, x))


TRAINING = """
import sys, torch
from torch import distributed
from users_model import Model

def train(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = Model()
    model.load_state_dict(torch.load(f"{folder}/start"))
    shared = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batches in torch.load(f"{folder}/batches"):
        optimizer.zero_grad()
        shared(batches[rank]).mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), f"{folder}/end{rank}")
    distributed.destroy_process_group()

torch.multiprocessing.start_processes(train, (FOLDER,), 2, start_method="fork")
"""


def test_two_processes_train_one_model_with_one_cache(model, tmp_path):
    batches = [[torch.randn(2, n, 4) for n in pair] for pair in [(3, 3), (4, 6), (7, 2)]]
    torch.save(batches, tmp_path / "batches")
    torch.save(model.state_dict(), tmp_path / "start")
    run_python(
        TRAINING,
        prelude=f"import sys; FOLDER = {str(tmp_path)!r}; sys.path.append(FOLDER)",
        TE_ADJOINT_CACHE=str(tmp_path / "cache"),
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for pair in batches:
        optimizer.zero_grad()
        (sum(plain(model, x).mean() for x in pair) / 2).backward()
        optimizer.step()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"end{rank}"), model.state_dict())


def test_an_exported_graph_keeps_stop_gradient_and_its_index_checks():
    @tuner.pytorch.op
    def picked(x, ids):
        frozen = adjoint.stop_gradient(x)
        return te.compute(ids.shape, lambda i: x[ids[i]] * frozen[ids[i]])

    class Layer(torch.nn.Module):
        def forward(self, x, ids):
            return picked(x, ids)

    x, ids = torch.tensor([2.0, 3.0], requires_grad=True), torch.tensor([1, 1])
    exported = torch.export.export(Layer(), (x, ids)).module()
    assert torch.autograd.grad(exported(x, ids).sum(), x)[0].tolist() == [0, 6]
    with pytest.raises(IndexError):
        exported(x, ids + 1)
