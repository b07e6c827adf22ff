"""Trains a small selective-scan model, as in Mamba, to recall the last marked token.

Each batch has its own size and length. The same model is trained twice from the same weights: with
the scan as a tensor expression, and as a loop in PyTorch. Prints the loss and the time of both.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tvm import te, topi

import adjoint
import tuner

LENGTHS, BATCHES, TOKENS, WIDTH, STATES, REPORTS = (32, 160), (8, 24), 8, 64, 16, 5
ScanFunction = Callable[..., Tensor]


@tuner.pytorch.op
def scan(u: te.Tensor, dt: te.Tensor, a: te.Tensor, b: te.Tensor, c: te.Tensor) -> te.Tensor:
    def step(h: te.Tensor, rows: tuple[te.Tensor, ...]) -> tuple[te.Tensor, te.Tensor]:
        u, dt, b, c = rows
        new = te.compute(
            h.shape,
            lambda i, d, n: te.exp(-dt[i, d] * a[d, n]) * h[i, d, n] + dt[i, d] * u[i, d] * b[i, n],
        )
        n = te.reduce_axis((0, STATES))
        return new, te.compute(u.shape, lambda i, d: te.sum(new[i, d, n] * c[i, n], n))

    start = topi.full((u.shape[1], *a.shape), u.dtype, 0)
    return adjoint.scan(step, start, (u, dt, b, c))[1]


def plain_step(h: Tensor, a: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    u, dt, b, c = rows
    h = (-dt[..., None] * a).exp() * h + (dt * u)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def plain_scan(u: Tensor, dt: Tensor, a: Tensor, *bc: Tensor, step: Any = plain_step) -> Tensor:
    h, outputs = u.new_zeros(u.shape[1], *a.shape), []
    for rows in zip(u, dt, *bc, strict=True):
        h, y = step(h, a, *rows)
        outputs.append(y)
    return torch.stack(outputs)


class Model(nn.Module):
    def __init__(self, function: ScanFunction) -> None:
        super().__init__()
        self.scan = function
        self.embed = nn.Embedding(2 * TOKENS, WIDTH)
        self.dt, self.b, self.c = (nn.Linear(WIDTH, n) for n in (WIDTH, STATES, STATES))
        self.log_a = nn.Parameter(torch.linspace(-2, 1, STATES).repeat(WIDTH, 1))
        self.read = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        u = self.embed(tokens)
        dt = functional.softplus(self.dt(u) - 2)
        logits: Tensor = self.read(self.scan(u, dt, self.log_a.exp(), self.b(u), self.c(u)))
        return logits


def draw_batch() -> tuple[Tensor, Tensor]:
    """Tokens, of which one in five is marked, and the last marked one at each position."""
    length, batch = (int(torch.randint(*span, ())) for span in (LENGTHS, BATCHES))
    tokens, marked = torch.randint(TOKENS, (length, batch)), torch.rand(length, batch) < 0.2
    marked[0] = True
    latest = (marked * torch.arange(length)[:, None]).cummax(0).values
    return tokens + TOKENS * marked, tokens.gather(0, latest)


def train(function: ScanFunction, steps: int) -> Iterator[tuple[float, float]]:
    """The mean loss and the seconds of each stretch of steps."""
    torch.manual_seed(0)
    model = Model(function)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(REPORTS):
        start, total = time.perf_counter(), 0.0
        for _ in range(steps):
            tokens, answers = draw_batch()
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(tokens).flatten(0, 1), answers.flatten())
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        yield total / steps, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="for each line of the report")
    steps = parser.parse_args().steps
    ours, plain = (list(train(function, steps)) for function in (scan, plain_scan))
    print(" step      loss  PyTorch's   seconds  PyTorch's")
    for n, (mine, theirs) in enumerate(zip(ours, plain, strict=True), 1):
        print(f"{n * steps:5} {mine[0]:9.5f} {theirs[0]:10.5f} {mine[1]:9.3f} {theirs[1]:10.3f}")
    print("The first line includes compiling.")


if __name__ == "__main__":
    main()
