"""The local variables that hold a statement's shared values, and that LLVM turns into registers.

Making one through TVM is slow, so every statement of a function reuses the same few.
"""

from collections import Counter, defaultdict
from typing import Any

from tvm import tirx

from schedules.code.buffers import allocation, declare_buffer
from schedules.code.values import ONE, ZERO


class Registers:
    def __init__(self) -> None:
        self.allocations: list[Any] = []
        self._made: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._taken: Counter[str] = Counter()

    def free_all(self) -> None:
        self._taken.clear()

    def holding(self, value: Any, dtype: str) -> tuple[Any, Any]:
        """The statement that stores `value`, and a read of it."""
        made, number = self._made[dtype], self._taken[dtype]
        if number == len(made):
            buffer = declare_buffer("v", [ONE], dtype, "local")
            self.allocations.append(allocation(buffer))
            made.append((buffer, tirx.BufferLoad(buffer, [ZERO])))
        self._taken[dtype] += 1
        return tirx.BufferStore(made[number][0], value, [ZERO]), made[number][1]
