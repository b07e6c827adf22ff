"""A kernel as plain data and back, for `pickle` and `copy`."""

from typing import Any

from tuner import saved
from tuner.binary import Binary
from tuner.kernel import Code, Kernel, Origin
from tuner.signature import Signature


def parts_of(kernel: Kernel) -> tuple[Any, ...]:
    code = kernel.code
    binary = None if code.library else Binary.of(code.module)
    return kernel.signature, code._replace(module=None), kernel.origins, kernel.tuning, binary


def rebuilt(
    signature: Signature, code: Code, origins: list[Origin], tuning: Any, binary: Binary | None
) -> Kernel:
    module = binary.load() if binary else saved.module_of(code)
    kernel = Kernel(signature, code._replace(module=module), origins)
    kernel.tuning = tuning
    return kernel
