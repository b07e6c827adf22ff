"""The masked workloads in the forms that suit a GPU: each fused attention, and FlexAttention."""

import functools
from collections.abc import Callable
from functools import partial

import torch
import torch_sparse
from masked import CAP, WINDOW
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

_ALL = 2**30


def causal_by(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        return torch_sparse.fused(q, k, v, is_causal=True)


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (j > i - WINDOW)


def _flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, score: Callable | None = None
) -> Tensor:
    return flex_attention(q[None], k[None], v[None], score, mask)[0]


def _capped(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, mask: BlockMask) -> Tensor:
    # A slope for each row, as the gradient of one for each head is a crowd of atomic additions.
    each = slopes.float()[:, None].expand(-1, q.shape[1]).contiguous()
    return _flex(q, k, v, mask, lambda s, b, h, i, j: CAP * (s / CAP).tanh() - each[h, i] * (i - j))


class Flex:
    """Its table of blocks is made once, outside the timing, as it is when layers share a mask."""

    def __init__(self, attend: Callable[..., Tensor], allowed: Callable[..., Callable]) -> None:
        self._attend, self._allowed = attend, allowed

    def compiled(self) -> Callable[..., Tensor]:
        attend = torch.compile(self._attend, dynamic=False)

        @functools.cache
        def table(length: int, *integers: Tensor) -> BlockMask:
            allowed = self._allowed(length, *integers)
            return torch.compile(create_block_mask)(allowed, None, None, length, length, "cuda")

        def form(*inputs: Tensor) -> Tensor:
            floats = [x for x in inputs if x.is_floating_point()]
            return attend(*floats, table(floats[0].shape[1], *inputs[len(floats) :]))

        return form


def _same_document(length: int, offsets: Tensor) -> Callable[..., Tensor]:
    document = torch_sparse.rows_of(offsets, length).int()
    return lambda b, h, i, j: document[i] == document[j]


_FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
FORMS = {
    "causal_attention": [partial(causal_by, backend) for backend in _FUSED],
    "linear_cross_entropy": [partial(torch_sparse.cross_entropy_rows, n) for n in (_ALL, 2048)],
    "soft_nearest": [partial(torch_sparse.soft_nearest_rows, n) for n in (_ALL, 4096)],
}
COMPILED = {
    "causal_attention": [Flex(_flex, lambda _: _causal)],
    "window_attention": [Flex(_flex, lambda _: _window)],
    "capped_alibi_attention": [
        Flex(_capped, lambda _: _causal),
        partial(torch_sparse.capped_rows, 1024),
    ],
    "packed_attention": [Flex(_flex, _same_document)],
    "linear_cross_entropy": FORMS["linear_cross_entropy"][:1],
    "soft_nearest": FORMS["soft_nearest"][:1],
}
