"""Every name of PyTorch's that we use and that its documentation does not promise.

Only code that already holds a torch tensor calls these, so PyTorch need not be installed.
"""

import contextlib
import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def holders(storage: Any) -> int:
    """The tensors and other C++ objects that refer to a storage."""
    return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata))


def below_autograd() -> Any:
    return sys.modules["torch"]._C._AutoDispatchBelowAutograd()


def needs_no_dispatch(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass these through autograd, and tell nobody else."""
    torch = sys.modules["torch"]
    ordinary, keys_of = _ordinary_keys(), torch._C._dispatch_keys
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        keys |= keys_of(tensor).raw_repr()
    watched = torch._C._has_torch_function(tensors) or torch._C._autograd._profiler_enabled()
    skips_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(_autograd_key())
    return not (keys & ~ordinary or watched or (skips_autograd and torch.is_grad_enabled()))


@functools.cache
def _ordinary_keys() -> int:
    native = sys.modules["torch"]._C
    names = ["BackendSelect", "ADInplaceOrView"]
    names += [kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
    sets = (native.DispatchKeySet(getattr(native.DispatchKey, name)) for name in names)
    return int(functools.reduce(lambda a, b: a | b, sets).raw_repr())


@functools.cache
def _autograd_key() -> Any:
    return sys.modules["torch"]._C.DispatchKey.AutogradFunctionality


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, less its checks for torch.func."""
    return super(sys.modules["torch"].autograd.Function, function).apply


def is_autocast_on() -> bool:
    return bool(sys.modules["torch"]._C._is_any_autocast_enabled())


def is_transforming() -> bool:
    """Inside a transform of torch.func that needs a rule of ours, or where tensors may be dual."""
    torch = sys.modules["torch"]
    if (innermost := torch._C._functorch.peek_interpreter_stack()) is None:
        return bool(torch.autograd.forward_ad._current_level >= 0)
    return bool(innermost.key() != torch._C._functorch.TransformType.Functionalize)


def hint_of(size: Any) -> int:
    """A symbolic size's value in the call that is being traced, with no guard on it."""
    return size if isinstance(size, int) else int(size.node.hint or 64)


def c_function(name: str) -> int | None:
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value


def dispatch_mode() -> Any:
    return importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


def decomposition_of(operator: Any) -> Any:
    return importlib.import_module("torch._decomp").decomposition_table.get(operator)


def in_schema_order(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All the arguments of a call, defaults included."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]


def has_hint(number: Any) -> bool:
    """False for a symbolic number that comes from data."""
    return isinstance(number, int | float) or number.node.hint is not None


def is_plain_fake(tensor: Any) -> bool:
    wrapped = sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor).__name__ == "FakeTensor" and not wrapped and not tensor.is_nested


def was_written(example: Any) -> bool:
    """Whether torch.compile's graph changes this tensor, or a view of it, in place."""
    return not example.is_inference() and bool(example._version)  # those are never saved


def is_buffer(node: Any) -> bool:
    """A module's, such as a running mean."""
    return node.op == "placeholder" and "_buffers_" in node.name


def source_name(node: Any) -> str:
    """Of a node of torch.compile's graph, without the marks of where it was found."""
    name = re.sub(r"(?<=_)(modules|parameters|buffers)_|^[lg]_(self_)?", "", node.name)
    return name.strip("_") or node.name


def changes_a_shape(node: Any) -> bool:
    torch, name = sys.modules["torch"], getattr(node.target, "__name__", str(node.target))
    packet = getattr(torch.ops.aten, name.partition(".")[0], None) if name.endswith("_") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return node.op != "placeholder" and any(torch.Tag.inplace_view in o.tags for o in overloads)


def applied_mode_change(node: Any) -> bool:
    """If the node enters or leaves autocast, or sets the grad mode, does so."""
    torch = sys.modules["torch"]
    modes = torch.amp.autocast_mode
    if node.target is modes._enter_autocast:
        node.meta["entered"] = node.target(*node.args)
    elif node.target is modes._exit_autocast:
        node.target(node.args[0].meta["entered"])
    else:
        return node.target is torch._C._set_grad_enabled
    return True


@contextlib.contextmanager
def tracing(graph: Any) -> Iterator[None]:
    """With torch.compile's fake tensors and symbolic sizes."""
    torch = sys.modules["torch"]
    examples = (node.meta.get("example_value") for node in graph.nodes)
    modes = (x.fake_mode for x in examples if hasattr(x, "fake_mode"))
    fakes = next(modes, contextlib.nullcontext())
    with fakes, torch._dispatch.python.enable_python_dispatcher(), torch.no_grad():
        yield


def is_machinery(module: str) -> bool:
    """Whether a function from there wraps other code, or switches a mode."""
    homes = "_dynamo", "_functorch", "_C._functorch", "ops.higher_order", "autograd"
    return module.removeprefix("torch.").startswith(homes)
