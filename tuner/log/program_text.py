"""Programs as text, for workers and logs: TVM's own JSON, deflated, in base64."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te

from schedules import Program
from tuner.errors import LogError

MAX_BYTES = 1 << 28


def dump(inputs: Sequence[Any], outputs: Sequence[Any]) -> str:
    text = tvm.ir.save_json(tvm.runtime.convert([list(inputs), list(outputs)]))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def load(graph: str) -> tuple[list[Any], list[Any]]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(graph), MAX_BYTES).decode()
        inputs, outputs = map(list, tvm.ir.load_json(text))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RuntimeError,
        zlib.error,
    ) as error:
        raise LogError(f"the graph of a program record cannot be read: {error}") from error
    if not all(isinstance(tensor, te.Tensor) for tensor in inputs + outputs):
        raise LogError("the graph of a program record holds something other than tensors")
    return inputs, outputs


def restore(graph: str) -> Program:
    return Program.from_te(*load(graph))
