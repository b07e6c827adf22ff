"""Operators from papers and libraries, each set written before any of it was timed.

An operator is a tensor expression, followed by its forms for the peers. A form takes
`torch_library` or `jax_library` first, so that it is written once for both.
"""

from fresh import first, second
from fresh.suite import FORMS as FRESH_FORMS

SETS = {suite.group: suite.workloads for suite in [first.SUITE, second.SUITE]}

__all__ = ["FRESH_FORMS", "SETS"]
