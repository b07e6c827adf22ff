"""Training steps of public models with random weights: eager, Inductor and our back end."""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from changing_shapes import in_turns
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GAT

Task = tuple[nn.Module, Callable[[Any], Tensor]]
"""A model, and its loss on one batch."""
_STEPS = 10


def llama() -> Task:
    sizes = {"hidden_size": 128, "intermediate_size": 352, "vocab_size": 2000}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4)
    tokens = torch.randint(2000, (8, 256))
    return transformers.LlamaForCausalLM(
        config
    ), lambda m: m(tokens, labels=tokens, use_cache=False).loss


def convnext() -> Task:
    config = transformers.ConvNextConfig(
        hidden_sizes=[32, 64, 128, 256], depths=[2, 2, 2, 2], num_labels=10
    )
    images, labels = torch.randn(16, 3, 96, 96), torch.randint(10, (16,))
    return transformers.ConvNextForImageClassification(
        config
    ), lambda m: m(images, labels=labels).loss


def graph_attention() -> Task:
    x, edges, labels = (
        torch.randn(10000, 64),
        torch.randint(10000, (2, 100000)),
        torch.randint(10, (10000,)),
    )
    model = GAT(64, 64, num_layers=3, out_channels=10, heads=4, add_self_loops=False)
    return model, lambda m: functional.cross_entropy(m(x, edges), labels)


MODELS = {"llama": llama, "convnext": convnext, "graph_attention": graph_attention}


def training(task: Task, backend: str | None) -> Callable[[], float]:
    model = copy.deepcopy(task[0])
    run = torch.compile(model, backend=backend, dynamic=False) if backend else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        torch.autograd.backward(loss := task[1](run))
        optimizer.step()
        return loss.item()

    return step


def compare(name: str) -> None:
    torch.manual_seed(0)
    task, steps, waits, curves = MODELS[name](), [], [], []
    for backend in None, "inductor", "te_adjoint":
        steps.append(training(task, backend))
        start, first = time.perf_counter(), steps[-1]()
        waits.append(time.perf_counter() - start)
        curves.append([first, *(steps[-1]() for _ in range(_STEPS - 1))])
    torch.testing.assert_close(curves[2], curves[0], rtol=1e-3, atol=0)
    eager, inductor, ours = in_turns(steps)
    times = " | ".join(f"{ms:.3g}" for ms in (eager, inductor, ours))
    ratio = min(eager, inductor) / ours
    print(f"| `{name}` | {times} | {ratio:.2f}x | {waits[1]:.0f} | {waits[2]:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    print(
        "| Model | Eager, ms | Inductor, ms | Ours, ms | Ratio | First step, s: Inductor | Ours |"
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(
            TE_ADJOINT_CACHE=f"{cache}/ours", TORCHINDUCTOR_CACHE_DIR=f"{cache}/torch"
        )
        for name in parser.parse_args().names:
            compare(name)


if __name__ == "__main__":
    main()
