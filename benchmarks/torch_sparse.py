"""The masked and ragged workloads in PyTorch, in every form that may be the fastest."""

from functools import partial

import torch
from masked import CAP, WINDOW
from torch import Tensor
from torch.nn import functional


def fused(q: Tensor, k: Tensor, v: Tensor, **options) -> Tensor:
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


def window_blocks(attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each block of rows against its own block of keys and the one before."""
    q, k, v = (x.unflatten(1, (-1, WINDOW)) for x in (q, k, v))
    k, v = (torch.cat([x.roll(1, 1), x], 2) for x in (k, v))
    j = torch.arange(-WINDOW, WINDOW, device=q.device)
    starts = torch.arange(q.shape[1], device=q.device)[:, None, None] * WINDOW
    i = j[WINDOW:, None]
    return attend(q, k, v, ((j <= i) & (j > i - WINDOW) & (starts + j >= 0))[None]).flatten(1, 2)


def by_products(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, (q * q.shape[-1] ** -0.5) @ k.mT, -torch.inf).softmax(-1) @ v


def capped_rows(rows: int, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    """Some rows at a time, against only the keys up to their last."""
    j, parts = torch.arange(q.shape[1], device=q.device), []
    for start in range(0, q.shape[1], rows):
        stop = min(start + rows, q.shape[1])
        ahead = j[start:stop, None] - j[:stop]
        scores = (q[:, start:stop] * (q.shape[2] ** -0.5 / CAP)) @ k[:, :stop].mT
        scores = CAP * scores.tanh() - slopes[:, None, None] * ahead
        parts.append(torch.where(ahead >= 0, scores, -torch.inf).softmax(2) @ v[:, :stop])
    return torch.cat(parts, 1)


def cross_entropy_rows(rows: int, x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    pairs = zip(x.split(rows), labels.split(rows), strict=True)
    return torch.cat([functional.cross_entropy(a @ w.T, b, reduction="none") for a, b in pairs])


def soft_nearest_rows(rows: int, x: Tensor, y: Tensor, potential: Tensor) -> Tensor:
    shift, doubled = potential - y.square().sum(1), 2 * y.T
    sums = [torch.addmm(shift, part, doubled).logsumexp(1) for part in x.split(rows)]
    return torch.cat(sums) - x.square().sum(1)


def rows_of(offsets: Tensor, count: int) -> Tensor:
    return torch.repeat_interleave(offsets.diff(), output_size=count)


def bags(h: Tensor, weights: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    return functional.embedding_bag(
        columns, h, offsets[:-1], mode="sum", per_sample_weights=weights
    )


def added(h: Tensor, weights: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    return torch.zeros_like(h).index_add(0, rows, weights[:, None] * h.index_select(0, columns))


def bags_by_rows(h: Tensor, weights: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    offsets = torch.searchsorted(rows, torch.arange(len(h) + 1, device=h.device))
    return bags(h, weights, columns, offsets)


def graph_attention(mix, h: Tensor, left: Tensor, right: Tensor, columns: Tensor, rows: Tensor):
    z = functional.leaky_relu(left.index_select(0, columns) + right.index_select(0, rows), 0.2)
    top = torch.full_like(left, -torch.inf).scatter_reduce(0, rows, z.detach(), "amax")
    p = (z - top.index_select(0, rows)).exp()
    total = torch.zeros_like(left).index_add(0, rows, p)
    return mix(h, p / total.index_select(0, rows), columns, rows)


def scattered_max(x: Tensor, offsets: Tensor) -> Tensor:
    rows = rows_of(offsets, len(x))[:, None].expand_as(x)
    return x.new_full((len(offsets) - 1, x.shape[1]), -torch.inf).scatter_reduce(0, rows, x, "amax")


def bagged_max(x: Tensor, offsets: Tensor) -> Tensor:
    every = torch.arange(len(x), device=x.device)
    return functional.embedding_bag(every, x, offsets[:-1], mode="max")


def expert_matmul(x: Tensor, w: Tensor, experts: Tensor) -> Tensor:
    """It relies on the rows being sorted by expert, which ours does not."""
    parts = x.split(torch.bincount(experts, minlength=len(w)).tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, w.unbind(), strict=True)])


@torch.compiler.disable
def packed_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    """There is nothing to compile between the fused calls, whose shapes all differ."""
    lengths = offsets.diff().tolist()
    documents = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([fused(*document) for document in documents], 1)


def nearest(count: int, rows: int, x: Tensor, y: Tensor) -> Tensor:
    """Finds the neighbours with no gradient, then measures only those."""
    with torch.no_grad():
        norms, doubled = y.square().sum(1), -2 * y.T
        scores = (torch.addmm(norms, part, doubled) for part in x.split(rows))
        found = torch.cat([part.topk(count, largest=False).indices for part in scores])
    return (x[:, None] - y[found]).square().sum(2)


_ALL = 2**30
FORMS = {
    "causal_attention": [partial(fused, is_causal=True)],
    "window_attention": [
        partial(window_blocks, attend)
        for attend in (functional.scaled_dot_product_attention, by_products)
    ],
    "capped_alibi_attention": [partial(capped_rows, rows) for rows in (512, 1024)],
    "linear_cross_entropy": [partial(cross_entropy_rows, rows) for rows in (_ALL, 200)],
    "soft_nearest": [partial(soft_nearest_rows, rows) for rows in (_ALL, 500)],
    "csr_aggregate": [bags, lambda h, w, c, offsets: added(h, w, c, rows_of(offsets, len(w)))],
    "graph_attention": [partial(graph_attention, mix) for mix in (bags_by_rows, added)],
    "segment_max": [
        bagged_max,
        lambda x, offsets: torch.segment_reduce(x, "max", offsets=offsets),
        scattered_max,
    ],
    "expert_matmul": [expert_matmul],
    "packed_attention": [packed_attention],
    "nearest_eight": [partial(nearest, 8, 500)],
}
