"""Replaces the plain PrimFuncs of `emit` with our kernels, linked as external modules.

They are compiled apart because TVM's own passes do not keep to IEEE rules for NaN and infinity.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm
from tvm import ir, relax, te

import tuner
from schedules import Program
from tuner.files import PathLike
from tuner.log import program_text
from tuner.log.logfile import Logs
from tuner.relax.calls import GRAPH, parts, zeros
from tuner.search.budget import split

TeProgram = tuple[Sequence[te.Tensor], Sequence[te.Tensor]]
_CALLS = ("relax.call_tir", "relax.call_tir_with_grad")


def link(
    module: tvm.IRModule,
    target: Any = "llvm",
    *,
    log: Logs | None = None,
    sizes: Mapping[str, int] | None = None,
) -> tvm.IRModule:
    """`module` with each call of `emit`, and of its gradient, running one of our kernels.

    Apply it after `relax.transform.Gradient`. A kernel computes only the results that are used.
    """
    linked, needed = _with_external_calls(module)
    kernels = [
        tuner.compile(*graph, target, log=log, sizes=_own(sizes, graph), symbol=symbol)
        for symbol, graph in needed.items()
    ]
    earlier = list((linked.attrs or {}).get("external_mods", []))
    return linked.with_attr("external_mods", [*earlier, *(k.code.module for k in kernels)])


def tune(
    module: tvm.IRModule,
    target: Any = "llvm",
    *,
    log: PathLike,
    trials: int | None = None,
    seconds: float | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> tvm.IRModule:
    """Tunes the kernels that `link` would compile, each with an equal share, and links them."""
    needed = list(_with_external_calls(module)[1].values())
    for graph, budget in zip(needed, split(trials, seconds, [1] * len(needed)), strict=True):
        tuner.tune(*graph, target, log=log, sizes=_own(sizes, graph), seed=seed, **budget)
    return link(module, target, log=log, sizes=sizes)


def _own(sizes: Mapping[str, int] | None, graph: TeProgram) -> dict[str, int]:
    names = Program.from_te(*graph).sizes
    return {name: size for name, size in (sizes or {}).items() if name in names}


def _with_external_calls(module: tvm.IRModule) -> tuple[tvm.IRModule, dict[str, TeProgram]]:
    """The rewritten module, and the graph that each external symbol must compute."""
    rewriter = _Rewriter(_tidied(module))
    return _tidied(rewriter.rewritten()), rewriter.needed


def _tidied(module: tvm.IRModule) -> tvm.IRModule:
    module = relax.transform.CanonicalizeBindings()(module)
    module = relax.transform.CanonicalizeBindings()(_TupleFolder(module).rewritten())
    return relax.transform.DeadCodeElimination()(module)


def _used_results(functions: Iterable[relax.Function]) -> Callable[[Any], set[int] | None]:
    """Gives the fields of a tuple variable that are read, or None if it is used whole."""
    reads: dict[Any, list[int]] = defaultdict(list)
    uses: Counter[Any] = Counter()

    @relax.expr_functor.visitor
    class Uses(relax.PyExprVisitor):  # type: ignore[misc]
        def visit_tuple_getitem_(self, item: Any) -> None:
            if isinstance(item.tuple_value, relax.Var):
                reads[item.tuple_value].append(item.index)
            else:
                self.visit_expr(item.tuple_value)

        def visit_var_(self, var: Any) -> None:
            uses[var] += 1

        visit_dataflow_var_ = visit_var_

    for function in functions:
        Uses().visit_expr(function)
    return lambda var: None if uses[var] else set(reads[var])


class _ModuleMutator(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self._module = module

    def rewritten(self) -> tvm.IRModule:
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self.builder_.update_func(name, self.visit_expr(function))
        return self.builder_.get()


@relax.expr_functor.mutator
class _TupleFolder(_ModuleMutator):
    """(a, b)[0] is a. Without this, every field of a tuple would count as used."""

    def visit_tuple_getitem_(self, item: Any) -> Any:
        source = self.visit_expr(item.tuple_value)
        value = self.lookup_binding(source) if isinstance(source, relax.Var) else source
        if isinstance(value, relax.Tuple) and not _leaves_dataflow(source, value[item.index]):
            return value[item.index]
        return relax.TupleGetItem(source, item.index)


def _leaves_dataflow(source: Any, field: Any) -> bool:
    return isinstance(field, relax.DataflowVar) and not isinstance(source, relax.DataflowVar)


@relax.expr_functor.mutator
class _Rewriter(_ModuleMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.needed: dict[str, TeProgram] = {}
        functions = (f for f in module.functions.values() if isinstance(f, relax.Function))
        self._used = _used_results(functions)

    def visit_var_binding_(self, binding: Any) -> None:
        call = binding.value
        is_tir = isinstance(call, ir.Call) and isinstance(call.op, ir.Op) and call.op.name in _CALLS
        text = (self._module[call.args[0]].attrs or {}).get(GRAPH) if is_tir else None
        if text is None:
            super().visit_var_binding_(binding)
            return
        inputs, outputs = program_text.load(str(text))
        types = [call.ty] if isinstance(call.ty, relax.TensorType) else list(call.ty.fields)
        kept = sorted(self._used(binding.var) or range(len(outputs)))
        graph = inputs, [outputs[n] for n in kept]
        symbol = f"{call.args[0].name_hint}_{Program.from_te(*graph).key[:12]}"
        self.needed[symbol] = graph
        arguments = self.visit_expr(call.args[1])
        external = relax.call_dps_packed(symbol, arguments, [types[n] for n in kept])
        results = parts(self.builder_, self.builder_.emit(external), range(len(kept)))
        found = dict(zip(kept, results, strict=True))
        fields = [found[n] if n in found else zeros(kind) for n, kind in enumerate(types)]
        value = fields[0] if len(types) == 1 else relax.Tuple(fields)
        self.builder_.emit_normalized(relax.VarBinding(binding.var, self.builder_.normalize(value)))
