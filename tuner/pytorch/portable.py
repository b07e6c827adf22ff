"""Operators for other processes: in an exported graph, and in a pickle."""

import contextlib
import functools
import importlib
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from tuner.autograd.passes import Pass
from tuner.log import program_text
from tuner.pytorch import settings
from tuner.pytorch.kernels import Logbook
from tuner.pytorch.library import LIBRARY, LibraryOperator, hidden_from_dynamo

# The text is the whole program, so a graph that calls this needs nothing but the package.
LIBRARY.define("run(str program, Tensor[] xs) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


def exported_call(forward: Pass, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _run(program_text.dump(forward.inputs, forward.outputs), *tensors)


def _run(text: str, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return list(torch.ops.te_adjoint.run(text, tensors))


@functools.lru_cache(maxsize=1024)
def _loaded(text: str, device: torch.device) -> LibraryOperator:
    forward, call = Pass(*program_text.load(text)), functools.partial(_run, text)
    return LibraryOperator("exported", forward, (), device, Logbook(None), None, call=call)


def _through(method: str) -> Any:
    return lambda text, xs: list(getattr(_loaded(text, xs[0].device), method)(xs))


LIBRARY.impl("run", hidden_from_dynamo(_through("computed")), "CompositeExplicitAutograd")
LIBRARY.impl("run", _through("recorded"), "Autograd")
torch.library.register_fake("te_adjoint::run", _through("faked"), lib=LIBRARY)


def code_of(function: Any) -> bytes | None:
    """The function with the user's helpers that it calls, unless it reaches what has no pickle."""
    reached = [function, *settings.functions_behind(function)]
    modules = {sys.modules.get(getattr(each, "__module__", "")) for each in reached} - {None}
    added = [
        m for m in modules if m and m.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    with contextlib.ExitStack() as stack, contextlib.suppress(pickle.PicklingError, TypeError):
        for module in (module for module in added if not settings.is_from_a_library(module)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(function))
    return None


def by_name_or_code(module: str, name: str, code: bytes | None) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        if code is None:
            raise
        return pickle.loads(code)
