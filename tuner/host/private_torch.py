"""Every name of PyTorch's that we use and that its documentation does not promise.

Only code that already holds a torch tensor calls these, so PyTorch need not be installed.
"""

import ctypes
import sys
from typing import Any


def holders(storage: Any) -> int:
    """The tensors and other C++ objects that refer to a storage."""
    return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata))


def below_autograd() -> Any:
    return sys.modules["torch"]._C._AutoDispatchBelowAutograd()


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
