"""Trains a graph attention network to find each node's community, from noisy features.

The same network is trained twice from the same weights: with the attention as a tensor expression,
and with PyTorch's scatters. Prints the loss and the time of both.
"""

import argparse
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from tvm import te, topi

import tuner

NODES, EDGES, COMMUNITIES, WIDTH, REPORTS = 5000, 80000, 6, 32, 5
Attention = Callable[..., Tensor]


@tuner.pytorch.op
def attend(h: te.Tensor, keys: te.Tensor, source: te.Tensor, target: te.Tensor) -> te.Tensor:
    """Each node averages its sources, by a softmax over the edges that end at it."""
    nodes, edges = h.shape[:1], source.shape
    e = te.reduce_axis((0, edges[0]), "e")
    raw = te.compute(edges, lambda k: keys[source[k], 0] + keys[target[k], 1])
    z = topi.nn.leaky_relu(raw, 0.2)
    top = te.compute(nodes, lambda n: te.max(z[e], e, where=target[e] == n))
    p = te.compute(edges, lambda k: te.exp(z[k] - top[target[k]]))
    total = te.compute(nodes, lambda n: te.sum(p[e], e, where=target[e] == n))
    share = te.compute(edges, lambda k: p[k] / total[target[k]])
    return te.compute(
        h.shape, lambda n, d: te.sum(share[e] * h[source[e], d], e, where=target[e] == n)
    )


def plain_attend(h: Tensor, keys: Tensor, source: Tensor, target: Tensor) -> Tensor:
    z, zeros = functional.leaky_relu(keys[source, 0] + keys[target, 1], 0.2), h.new_zeros(len(h))
    top = zeros.scatter_reduce(0, target, z.detach(), "amax", include_self=False)
    p = (z - top[target]).exp()
    share = p / zeros.index_add(0, target, p)[target]
    return torch.zeros_like(h).index_add(0, target, share[:, None] * h.index_select(0, source))


class Network(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.mix = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.keys = nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(2))
        self.read = nn.Linear(WIDTH, COMMUNITIES)

    def forward(self, h: Tensor, source: Tensor, target: Tensor) -> Tensor:
        for mix, keys in zip(self.mix, self.keys, strict=True):
            h = mix(h)
            h = functional.elu(self.attention(h, keys(h), source, target))
        logits: Tensor = self.read(h)
        return logits


def draw_graph() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Features, edges and communities. Two edges in three are drawn within a community."""
    community = torch.arange(NODES) % COMMUNITIES
    source, target = torch.randint(NODES - COMMUNITIES, (2, EDGES))
    kindred = source - community[source] + community[target]
    source = torch.where(torch.rand(EDGES) < 2 / 3, kindred, source)
    features = 0.2 * torch.randn(COMMUNITIES, WIDTH)[community] + torch.randn(NODES, WIDTH)
    return features, source, target, community


def train(attention: Attention, steps: int) -> Iterator[tuple[float, float]]:
    """The mean loss and the seconds of each stretch of steps."""
    torch.manual_seed(0)
    *graph, community = draw_graph()
    network = Network(attention)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(REPORTS):
        start, total = time.perf_counter(), 0.0
        for _ in range(steps):
            optimizer.zero_grad()
            loss = functional.cross_entropy(network(*graph), community)
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        yield total / steps, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="for each line of the report")
    steps = parser.parse_args().steps
    ours, plain = (list(train(attention, steps)) for attention in (attend, plain_attend))
    print(" step      loss  PyTorch's   seconds  PyTorch's")
    for n, (mine, theirs) in enumerate(zip(ours, plain, strict=True), 1):
        print(f"{n * steps:5} {mine[0]:9.5f} {theirs[0]:10.5f} {mine[1]:9.3f} {theirs[1]:10.3f}")
    print("The first line includes compiling.")


if __name__ == "__main__":
    main()
