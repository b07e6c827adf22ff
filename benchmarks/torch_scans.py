"""The recurrences in PyTorch. Under torch.compile only a loop's step is compiled, as unrolling
a thousand steps takes far longer than the benchmark allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

FAR = 1e9


@dataclass(frozen=True)
class Looped:
    """`loop(step, *inputs)`."""

    loop: Callable[..., Tensor]
    step: Callable[..., object]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.loop(self.step, *inputs)

    def compiled(self) -> "Looped":
        return replace(self, step=torch.compile(self.step, dynamic=False))


def stacked(step, state: Tensor, *sequences: Tensor) -> Tensor:
    outputs = []
    for rows in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        state, output = step(state, *rows)
        outputs.append(output)
    return torch.stack(outputs)


def affine_step(h: Tensor, factor: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    h = torch.addcmul(term, factor, h)
    return h, h


def by_halving(factors: Tensor, terms: Tensor) -> Tensor:
    """The associative scan: join neighbours, solve the half as long, and fill in the rest."""
    if len(terms) < 2:
        return terms
    pairs = len(terms) // 2
    (a, b), (x, y) = (t[: 2 * pairs].unflatten(0, (pairs, 2)).unbind(1) for t in (factors, terms))
    odd = by_halving(a * b, b * x + y)
    even = torch.cat([x[:1], a[1:] * odd[:-1] + x[1:]])
    whole = torch.stack([even, odd], 1).flatten(0, 1)
    return torch.cat([whole, factors[-1:] * whole[-1:] + terms[-1:]]) if len(terms) % 2 else whole


def gates(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    keep = a.sigmoid()
    return keep, x - keep * x


def selective_step(h: Tensor, a: Tensor, u: Tensor, dt: Tensor, b: Tensor, c: Tensor):
    h = torch.exp(dt.unsqueeze(2) * -a) * h + (dt * u).unsqueeze(2) * b.unsqueeze(1)
    return h, (h * c.unsqueeze(1)).sum(2)


def selective_loop(step, u: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    start = u.new_zeros(u.shape[1], *a.shape)
    return stacked(lambda h, *rows: step(h, a, *rows), start, u, functional.softplus(dt), b, c)


def cell_step(h: Tensor, x: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    gate = torch.addmm(x, h, w).sigmoid()
    h = torch.lerp(h, torch.addmm(x, gate * h, v).tanh(), gate)
    return h, h


def ctc(logits: Tensor, labels: Tensor) -> Tensor:
    lengths = ([size] * len(labels) for size in (len(logits), labels.shape[1]))
    return functional.ctc_loss(logits.log_softmax(2), labels, *lengths, reduction="none")


def diagonal_step(previous: Tensor, before: Tensor, cost: Tensor, inside: Tensor) -> Tensor:
    """Each diagonal has one more position in front, for the row above the table."""
    ways = torch.stack([previous[:, 1:], previous[:, :-1], before[:, :-1]])
    cells = torch.where(inside, cost - ways.neg().logsumexp(0), FAR)
    return functional.pad(cells, (1, 0), value=FAR)


def diagonal_loop(step, cost: Tensor) -> Tensor:
    batch, n, _ = cost.shape
    rows = torch.arange(n, device=cost.device)
    columns = torch.arange(2 * n - 1, device=cost.device).unsqueeze(1) - rows
    skewed = cost[:, rows, columns.clamp(0, n - 1)].unbind(1)
    previous = cost.new_full((batch, n + 1), FAR)
    before = torch.cat([cost.new_zeros(batch, 1), previous[:, 1:]], 1)
    for costs, inside in zip(skewed, (columns >= 0) & (columns < n), strict=True):
        previous, before = step(previous, before, costs.contiguous(), inside), previous
    return previous[:, -1]


def wave_step(now: Tensor, before: Tensor, speed: Tensor, start: Tensor, push: Tensor) -> Tensor:
    wide = functional.pad(now, (1, 1, 1, 1))
    bend = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * now
    return 2 * now - before + speed * bend + push * start


def wave_loop(step, speed: Tensor, start: Tensor, source: Tensor) -> Tensor:
    now, before = start.clone(), start.clone()
    for push in source.unbind():
        now, before = step(now, before, speed, start, push), now
    return now


def splat(pixels: Tensor, centres: Tensor, opacity: Tensor, colours: Tensor) -> Tensor:
    dx, dy = (pixels[:, n, None] - centres[:, n] for n in range(2))
    alpha = 0.99 * opacity.sigmoid() * torch.exp(-50 * (dx * dx + dy * dy))
    clear = 1 - alpha
    return (clear.cumprod(1) / clear * alpha) @ colours


FORMS = {
    "gated_recurrence": [
        Looped(lambda step, a, x: stacked(step, torch.zeros_like(x[0]), *gates(a, x)), affine_step),
        lambda a, x: by_halving(*gates(a, x)),
    ],
    "selective_scan": [Looped(selective_loop, selective_step)],
    "gated_cell": [
        Looped(
            lambda step, x, w, v: stacked(lambda h, x: step(h, x, w, v), torch.zeros_like(x[0]), x),
            cell_step,
        )
    ],
    "ctc": [ctc],
    "soft_dtw": [Looped(diagonal_loop, diagonal_step)],
    "wave": [Looped(wave_loop, wave_step)],
    "splat": [splat],
    "long_cumsum": [lambda x: x.tanh().cumsum(1)],
}
