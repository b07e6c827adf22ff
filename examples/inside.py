"""Prints one small operator at each level of the compiler. docs/architecture.md explains them."""

from tvm import te

import adjoint
from adjoint.ir.expr import TRUE
from schedules import Machine, Plan, Program
from schedules.code.statements import Allocate, Assign, Grid, Loop

x, w = te.placeholder((4096, 256), name="x"), te.placeholder((256,), name="w")
k = te.reduce_axis((0, 256), "k")
square = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], name="square")
total = te.compute((4096,), lambda i: te.sum(square[i, k], axis=k), name="total")
y = te.compute(x.shape, lambda i, j: x[i, j] * w[j] * te.rsqrt(total[i]), name="y")


def print_nest(nest):
    print("for", ", ".join(f"{a} < {a.extent}" for a in nest.axes))
    for write in nest.writes:
        sign = f"{write.reducer.kind}=" if write.reducer else "="
        print("   ", *write.targets, sign, *write.values)


def print_loops(block, indent=""):
    for statement in block:
        match statement:
            case Assign(pairs):
                for target, value in pairs:
                    print(f"{indent}{target} = {value}".replace(f", {TRUE}]", "]"))
            case Allocate(body=body):
                print_loops(body, indent)
            case Grid(vars=[var], body=body) | Loop(var=var, body=body):
                kind = "parallel for" if isinstance(statement, Grid) else "for"
                print(f"{indent}{kind} {var} < {var.extent}:")
                print_loops(body, indent + "  ")


print(adjoint.equations(y), end="\n\n")

machine = Machine.of({"kind": "llvm", "mcpu": "haswell", "num-cores": 2})
(task,) = Plan(Program.from_te([x, w], [y]), machine).tasks
for nest in task.group.nests:
    print_nest(nest)
print("shared:", *task.group.shared, end="\n\n")

config = {
    "parallel": [["g0", 8]],
    "serial": [],
    "nests": [
        {"vector": "a0", "order": ["g0", "a0"], "tile": {}, "pack": {}},
        {"vector": "g0", "order": ["g0"], "tile": {}, "pack": {}},
        {"vector": "a0", "order": ["g0", "a0"], "tile": {}, "pack": {}},
    ],
}
print_loops([task.lower(config)])
