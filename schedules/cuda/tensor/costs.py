"""What a tensor-core kernel does, counted for the hardware model."""

from adjoint.ir.expr import Expr, walk
from schedules.cuda.gpu import EXPECTED, WARP, Gpu, ceil_div, round_up
from schedules.cuda.model.constants import FITTED
from schedules.cuda.model.seconds import Costs
from schedules.cuda.tensor.layout import FRAGMENT, Layout
from schedules.cuda.tensor.lowering.products import piece_pairs
from schedules.cuda.tensor.operands import CHUNK
from schedules.cuda.tensor.ranges import skipping_masks
from schedules.nests.masks import density
from schedules.work import POLYNOMIAL, Sizes, op_cost

_SHARED_BYTES_A_CYCLE = 128
_SCHEDULERS = 4


def costs_of(layout: Layout, gpu: Gpu, sizes: Sizes) -> Costs:
    chain, blocking = layout.chain, layout.blocking
    rows, columns = (max(sizes.of(a.extent), 1) for a in (chain.row, chain.column))
    width = max(sizes.of(chain.width.extent), 1) if chain.width is not None else 0
    blocks = sizes.points(chain.batch) * ceil_div(rows, blocking.rows) * blocking.splits
    blocks *= max(ceil_div(width, blocking.width), 1)
    live = density(skipping_masks(chain), sizes) * columns
    live = min(live + blocking.rows * (live < columns), columns)
    steps = ceil_div(ceil_div(int(live), blocking.columns), blocking.splits)

    costs = Costs(max(blocks, 1), blocking.threads, 4 * layout.words, _registers(layout), EXPECTED)
    _count_multiplications(costs, layout, steps, gpu)
    _count_copies(costs, layout, steps)
    points = 2 * blocking.fragments * blocking.columns // 4
    work = _operations(layout.recipe.point_values, chain.pieces == 1, chain.row, chain.column)
    results = blocking.fragments * blocking.width // 2 * len(layout.recipe.mixes)
    rescaled = results * (layout.recipe.peak is not None or layout.starts_anew)
    weights = 3 * chain.pieces - 2.5 if chain.products else 0
    each_point = work + len(layout.recipe.totals) + weights * len(layout.recipe.mixes)
    costs.instructions += steps * (points * each_point + rescaled + 30) + 12 * results + 200
    costs.waits += steps * FITTED.barrier_latency + 2 * FITTED.memory_latency
    step_cycles = (costs.waits + costs.instructions) / max(steps, 1)
    costs.waits += steps * max(1.5 * FITTED.memory_latency - blocking.ahead * step_cycles, 0)
    costs.device_bytes = sum(map(sizes.bytes, chain.inputs))
    written = 4 * sizes.points((*chain.batch, chain.row)) * max(width, 1) * len(chain.writes)
    costs.device_bytes += written * blocking.splits
    if blocking.splits > 1:
        for moved in [written * blocking.splits, *[written] * len(chain.followers)]:
            costs.add_pass(moved, gpu)
    return costs


def _registers(layout: Layout) -> float:
    chain, blocking, mixes = layout.chain, layout.blocking, len(layout.recipe.mixes)
    points = blocking.fragments * blocking.columns // 2 * bool(chain.products)
    sums = mixes * blocking.fragments * blocking.width // 2 * (1 + layout.starts_anew)
    products, weights = points * len(chain.products), points * mixes * chain.pieces / 2
    tiles = [tile for tile in layout.tiles.values() if tile.is_streamed]
    copies = sum(tile.lines * tile.length for tile in tiles) / (CHUNK * blocking.threads)
    fragments = 8 * (blocking.fragments + 1) * chain.pieces
    return 28 + sums + max(products, weights) + min(products, weights) / 2 + copies + fragments


def _count_multiplications(costs: Costs, layout: Layout, steps: int, gpu: Gpu) -> None:
    chain, blocking = layout.chain, layout.blocking
    # The pieces of each operand, whether the left one is in shared memory, and the two sizes.
    shapes = [
        (*(t.pieces for t in layout.operands(p)), True, blocking.columns, p.depth.extent.value)
        for p in chain.products
    ]
    for mix in layout.recipe.mixes:
        left = chain.pieces if chain.products else layout.weights(mix).pieces
        shapes.append(
            (left, layout.values(mix).pieces, not chain.products, blocking.width, blocking.columns)
        )
    for left, right, is_loaded, columns, depth in shapes:
        turns, pairs = steps * round_up(depth, FRAGMENT) / FRAGMENT, len(piece_pairs(left, right))
        products = turns * pairs * blocking.fragments * FRAGMENT**2 * columns
        lines = left * blocking.fragments * FRAGMENT * is_loaded + right * columns
        costs.instructions += turns * (pairs * blocking.fragments * columns / 8 + lines / FRAGMENT)
        costs.tensor_products += products
        costs.memory_cycles += turns * lines * 2 * FRAGMENT / _SHARED_BYTES_A_CYCLE
        costs.waits += products * _SCHEDULERS / gpu.tensor_lanes


def _count_copies(costs: Costs, layout: Layout, steps: int) -> None:
    for tile in layout.tiles.values():
        times = steps if tile.is_streamed else 1
        chunks = times * tile.lines * tile.length / (CHUNK * layout.blocking.threads)
        divisions = sum(e.op in ("floordiv", "floormod") for e in walk([tile.operand]))
        each = 3 + FITTED.division * divisions
        if not tile.is_copied:
            each += CHUNK * (3 * tile.pieces + divisions + _operations([tile.operand], False))
            costs.waits += times * FITTED.memory_latency / 2
        costs.instructions += chunks * each
        costs.memory_cycles += chunks * tile.pieces * 2 * CHUNK * WARP / _SHARED_BYTES_A_CYCLE
        itemsize = 2 if tile.pieces == 1 else 4
        costs.l2_bytes += costs.blocks * times * tile.lines * tile.length * itemsize


def _operations(roots: list[Expr], is_rough: bool, *axes: Expr) -> float:
    """Instructions for what changes along all of `axes`."""
    varying = (e for e in walk(roots) if e.args and e.op != "load" and e.vars.issuperset(axes))
    return sum((4 if is_rough else 10) if op_cost(e) >= POLYNOMIAL else 0.7 for e in varying)
