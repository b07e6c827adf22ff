"""What `differentiate` returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import te

from adjoint.ir.tvm.walks import tensor_key

Value = TypeVar("Value")


class TensorMap(Mapping[te.Tensor, Value]):
    """A read-only mapping from tensors. A dict will not do: `==` on 0-d tensors raises."""

    def __init__(self, items: Iterable[tuple[te.Tensor, Value]] = ()) -> None:
        self._items = {tensor_key(tensor): (tensor, value) for tensor, value in items}

    def __getitem__(self, tensor: te.Tensor) -> Value:
        if not isinstance(tensor, te.Tensor) or tensor_key(tensor) not in self._items:
            raise KeyError(getattr(tensor, "name", tensor))
        return self._items[tensor_key(tensor)][1]

    def __iter__(self) -> Iterator[te.Tensor]:
        return (tensor for tensor, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"TensorMap({[tensor.name for tensor in self]})"


@dataclass(frozen=True, eq=False)
class DifferentiationResult:
    """Gradients of the requested inputs. It unpacks, indexes and has a length like `result`."""

    result: list[te.Tensor]
    """One adjoint per entry of `inputs`."""

    adjoints: Mapping[te.Tensor, te.Tensor]
    """The adjoint of every tensor between the inputs and the output."""

    adjoint_summands: Mapping[te.Tensor, Mapping[te.Tensor, te.Tensor]]
    """For each of those tensors, what each of its consumers contributes to its adjoint."""

    def __getitem__(self, position: Any) -> Any:
        return self._requested()[position]

    def __iter__(self) -> Iterator[te.Tensor]:
        return iter(self._requested())

    def __len__(self) -> int:
        return len(self._requested())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        names = [tensor.name for tensor in self.result]
        return f"DifferentiationResult(result={names}, {len(self.adjoints)} adjoints)"

    def _requested(self) -> list[te.Tensor]:
        if not self.result:
            raise ValueError(
                "differentiate() was given no inputs, so there is no result to index: "
                "look tensors up in .adjoints instead"
            )
        return self.result
