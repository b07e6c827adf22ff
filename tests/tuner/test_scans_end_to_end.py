"""A scan through each interface."""

import copy

import numpy as np
import torch
from numpy.testing import assert_allclose
from scan_programs import CASES, derivatives, longer

import schedules
import tuner
from benchmarks.scans import SCANS


def test_tuning_logging_and_saving(tmp_path):
    inputs, outputs, arrays, expected = derivatives(longer("selective"), "float32", 1)
    log = tmp_path / "scan.jsonl"
    assert not tuner.tune(inputs, outputs, trials=8, log=log, workers=1).tuning.failures
    kernel = tuner.compile(inputs, outputs, log=log)
    assert not any(origin.fallback for origin in kernel.origins)
    kernel.save(tmp_path / "scan.so")
    for each in tuner.load(tmp_path / "scan.so"), copy.deepcopy(kernel):
        for ours, theirs in zip(each(*arrays), expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    tuner.export(log, tmp_path / "scripts", "tvmscript")
    assert list((tmp_path / "scripts").iterdir())


def test_every_row_of_a_checkpoint_passes_the_tuners_check(tmp_path):
    step = SCANS["wave"].step([(32, 32), (32, 32), (101,)])
    tasks = schedules.Plan(schedules.Program.from_te(*step), schedules.Machine.of("llvm")).tasks
    assert any(tensor.name == "checkpoint" for task in tasks for tensor in task.outputs)
    tuner.tune(*step, trials=6, workers=1, log=tmp_path / "log")
    assert not [r.failure for r in tuner.read_log(tmp_path / "log") if getattr(r, "failure", None)]


def test_a_pytorch_operator_to_second_order_with_a_strided_input():
    case = CASES["two_steps_back"]
    x, c = (torch.tensor(np.asfortranarray(a)).requires_grad_() for a in case.arrays())
    assert not x.is_contiguous()

    def penalty(function):
        gradients = torch.autograd.grad(function(x, c).square().sum(), [x, c], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), [x, c])

    torch.testing.assert_close(penalty(tuner.pytorch.op(case.formula)), penalty(case.twin))


def test_a_step_function_as_a_pytorch_operator():
    case = CASES["cell"]
    tensors = [torch.tensor(array).requires_grad_() for array in case.arrays()]
    forms = tuner.pytorch.op(case.formula), case.twin
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*tensors).sin().sum(), tensors) for f in forms)
    )


def test_a_scan_of_several_states_has_the_same_key_each_time():
    steps = [SCANS["wave"].step([(32, 32), (32, 32), (101,)]) for _ in range(8)]
    plans = [
        schedules.Plan(schedules.Program.from_te(*step), schedules.Machine.of("llvm"))
        for step in steps
    ]
    assert len({tuple(task.key for task in plan.tasks) for plan in plans}) == 1
