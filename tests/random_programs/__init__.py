"""Random tensor programs, each written twice: in TE, and in NumPy as an independent reference.

    @given(programs())
    def test_something(program):
        expected = program.reference(*program.arrays)

`random_program(random.Random(seed))` makes one without Hypothesis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from tvm import te

import adjoint
from random_programs.scans import Scans
from random_programs.sparse import Sparse


@dataclass(frozen=True)
class Program:
    inputs: list
    """Placeholders, float and integer."""
    output: te.Tensor
    arrays: list
    """A valid value for each input."""
    reference: Callable
    """The output for given arrays, computed by NumPy in float64. `each` may change every tensor."""

    @property
    def float_inputs(self):
        return [tensor for tensor in self.inputs if "float" in str(tensor.dtype)]

    def __repr__(self):
        return f"\n{adjoint.equations(self.output)}\n"


def programs(dtype="float64", longest_axis=6):
    """A Hypothesis strategy for programs of one to four stages."""
    return st.randoms(use_true_random=True).map(lambda r: random_program(r, dtype, longest_axis))


def random_program(
    random,
    dtype="float64",
    longest_axis=6,
    externs=False,
    scans=False,
    sparse=False,
    stencils=False,
):
    builder = _Builder(random, dtype, longest_axis)
    count = random.randint(1, 4 - 2 * (scans or sparse))
    for n in range(count):
        if scans and (n == 0 or builder.chance(0.3)):
            builder.add_scan()
        if sparse and (n == 0 or builder.chance(0.3)):
            random.choice(
                [builder.add_masked_chain] * 3 + [builder.add_ragged] * 2 + [builder.add_top_k]
            )()
        if stencils and (n == 0 or builder.chance(0.3)):
            builder.add_stencil()
        if not (scans or sparse) or builder.chance(0.7 - 0.3 * sparse):
            builder.add_stage()
        while externs and builder.shapes[-1] and builder.chance(0.3):
            builder.add_extern()
    return builder.program()


def random_chain(random, dtype):
    """Two products with a mask and elementwise work between them, and perhaps a stage after."""
    builder = _Builder(random, dtype, longest_axis=3)
    builder.add_masked_chain(of_products=True)
    if builder.chance(0.4):
        builder.add_stage()
    return builder.program()


class _Builder(Scans, Sparse):
    def program(self):
        def reference(*arrays, each=lambda array: array):
            values = dict(zip(self.arrays, arrays, strict=True))
            values |= {
                n: each(a.astype(np.float64)) for n, a in values.items() if a.dtype.kind != "i"
            }
            with np.errstate(all="ignore"):
                for n, recipe in self.recipes.items():
                    stage = np.broadcast_to(recipe(values), self.shapes[n])
                    values[n] = np.asarray(each(stage.astype(np.float64)))
            return values[len(self.tensors) - 1]

        inputs = [self.tensors[n] for n in self.arrays]
        return Program(inputs, self.tensors[-1], list(self.arrays.values()), reference)
