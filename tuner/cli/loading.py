"""Finds the operator that a command line names, and calls it on the shapes given there."""

import contextlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tvm import te

from tuner.autograd.tracing import traced
from tuner.autograd.training_step import listed_outputs
from tuner.cli.examples import EXAMPLES

_DTYPE = re.compile(r"float(16|32|64)|bfloat16|u?int(8|16|32|64)|bool")


def load_operator(
    name: str, shapes: Sequence[str], dtype: str, small: bool = False
) -> tuple[list[te.Tensor], list[te.Tensor]]:
    """The inputs and outputs of a built-in example, or of `FILE.py:FUNCTION`."""
    file, _, attribute = name.rpartition(":")
    if name in EXAMPLES:
        function, usual, little = EXAMPLES[name]
        shapes = shapes or (little if small else usual)
    elif file:
        function = _function_in(Path(file), attribute)
    else:
        raise ValueError(f"{name!r} is neither FILE.py:FUNCTION nor one of {', '.join(EXAMPLES)}")
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*shapes).arguments
    except TypeError:
        names = ", ".join(signature.parameters)
        raise ValueError(
            f"{name} needs one --shape for each of ({names}); got {len(shapes)}"
        ) from None
    labels = [
        label
        for key, value in bound.items()
        for label in ([key] if isinstance(value, str) else [f"{key}{n}" for n in range(len(value))])
    ]
    variables: dict[str, Any] = {}
    inputs = [
        _placeholder(label, shape, dtype, variables)
        for label, shape in zip(labels, shapes, strict=True)
    ]
    with _blaming(file or name):
        outputs = traced(function, *inputs)
    return inputs, listed_outputs(outputs)


def _function_in(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {file}")
    sys.path.insert(0, str(file.parent.absolute()))  # as for a script, so it finds its neighbours
    with _blaming(str(file)):
        function: Callable[..., Any] | None = runpy.run_path(str(file)).get(name)
    if not callable(function):
        raise ValueError(f"{file} defines no function {name!r}")
    return function


@contextlib.contextmanager
def _blaming(file: str) -> Iterator[None]:
    """Reports an error in the user's code by its line."""
    try:
        yield
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        place = f"{file}:{lines[-1]}" if lines else file
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error


def _placeholder(name: str, text: str, default_dtype: str, variables: dict[str, Any]) -> te.Tensor:
    """Reads `512x128`, `batch,128`, `4096:int64` or `scalar`."""
    dimensions, _, dtype = text.partition(":")
    if not _DTYPE.fullmatch(dtype := dtype or default_dtype):
        raise ValueError(f"{dtype!r} is not a dtype; try float32 or int64")
    parts = dimensions.removesuffix(",").split("," if "," in dimensions else "x")
    shape: list[Any] = []
    for part in () if dimensions == "scalar" else map(str.strip, parts):
        if part.isdecimal() and int(part) < 2**31:
            shape.append(int(part))
        elif part.isidentifier():
            shape.append(variables.setdefault(part, te.var(part)))
        else:
            raise ValueError(f"{text!r} is not a shape; write 512x128, batch,128 or 4096:int64")
    return te.placeholder(shape, dtype, name)
