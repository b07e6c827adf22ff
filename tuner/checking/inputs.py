"""Random inputs on which checking a program means something."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from adjoint.ir.evaluate import shape_at
from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.input_ranges import drawn, integer_ranges, rising
from adjoint.ir.stage import Node
from tuner.checking.place import Place, Placed, size_of

# Tried in order. The first is the standard normal; the others are intervals.
_DOMAINS = [None, (0.1, 0.9), (-0.1, 0.1), (1.1, 2.0), (0.001, 0.05)]
_PERIOD = 1_000_003  # a prime, so that no stride of a large tensor lines up with it
_MAX_ATTEMPTS = 40


def draw_inputs(
    place: Place,
    inputs: Sequence[Tensor],
    stages: Sequence[Node],
    sizes: Mapping[Expr, int],
    seed: int,
    run: Callable[[list[Placed]], Sequence[Placed]],
) -> list[Placed]:
    """Indices in range, and floats from the first domains on which `run` stays informative."""
    ranges, in_order = integer_ranges(inputs, stages, sizes), rising(inputs, stages)

    def draw(position: int, domain: tuple[float, float] | None) -> Placed:
        tensor, rng = inputs[position], np.random.default_rng([seed, position])
        shape = shape_at(tensor, sizes)
        if tensor in in_order and shape:
            return place.put(np.sort(drawn(rng, tensor.dtype, shape, ranges[tensor])))
        count = min(int(np.prod(shape)), _PERIOD)
        return place.tiled(drawn(rng, tensor.dtype, [count], ranges.get(tensor, domain)), shape)

    floats = [position for position, tensor in enumerate(inputs) if tensor not in ranges]
    changes = [(floats, domain) for domain in _DOMAINS[1:]]
    changes += [([position], domain) for position in floats for domain in _DOMAINS]
    best = [draw(position, None) for position in range(len(inputs))]
    score = _usefulness(place, run(best))
    for positions, domain in changes[:_MAX_ATTEMPTS]:
        if score > 0.999:
            break
        arrays = [draw(n, domain) if n in positions else array for n, array in enumerate(best)]
        if (new := _usefulness(place, run(arrays))) > score + 0.001:
            best, score = arrays, new
    if score == 0:
        raise ValueError("every output is NaN or infinite on random inputs")
    return best


def _usefulness(place: Place, outputs: Sequence[Placed]) -> float:
    """1 if all is finite, and nothing has underflowed to zero throughout."""
    samples = [place.thinned(output) for output in outputs if size_of(output)]
    scores = [np.isfinite(s).mean() * (1 if np.any(np.abs(s) > 1e-20) else 0.5) for s in samples]
    return float(np.mean(scores)) if scores else 1.0
