"""Expressions and stages as readable index equations."""

import textwrap
from collections.abc import Sequence

from adjoint.ir import index
from adjoint.ir.expr import TRUE, Expr, is_float, numpy_dtype, walk
from adjoint.ir.lets import repeated
from adjoint.ir.scan import Scan
from adjoint.ir.stage import Node

_ATOM, _SIGN, _PRODUCT, _SUM, _COMPARISON, _AND, _OR = range(7, 0, -1)
_INFIX = {
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "floormod": ("%", _PRODUCT),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "and": ("and", _AND),
    "or": ("or", _OR),
}

_LONGEST_REPEAT = 40

Texts = dict[Expr, tuple[str, int]]


def format_expr(expr: Expr) -> str:
    (text,), definitions = _format_together([expr])
    return f"{text} with {', '.join(definitions)}" if definitions else text


def _format_together(roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
    """A text for each root, and definitions for the long parts that they would repeat."""
    texts: Texts = {}
    shared, definitions = set(repeated(roots)), list[str]()
    for part in walk(roots):
        texts[part] = _format(part, texts)
        if part in shared and len(texts[part][0]) > _LONGEST_REPEAT:
            name = f"${len(definitions) + 1}"
            definitions.append(f"{name} = {texts[part][0]}")
            texts[part] = name, _ATOM
    return [texts[root][0] for root in roots], definitions


def _format(expr: Expr, texts: Texts) -> tuple[str, int]:
    def operand(arg: Expr, level: int = 0) -> str:
        text, binding = texts[arg] if arg in texts else _format(arg, texts)
        return text if binding >= level else f"({text})"

    match expr:
        case Expr("const"):
            value = numpy_dtype(expr.dtype).type(expr.value)
            return str(value), _ATOM if is_float(expr.dtype) or expr.value >= 0 else _SIGN
        case Expr("var"):
            return expr.name[1:].rstrip("'") if expr.name[:1] == "$" else expr.name, _ATOM
        case Expr("load", indices):
            return f"{expr.value.name}[{', '.join(map(operand, indices))}]", _ATOM
        case Expr("linear"):
            atoms, offset = index.terms(expr)
            parts = [
                (c < 0, operand(a, _PRODUCT) if abs(c) == 1 else f"{abs(c)}*{operand(a, _SIGN)}")
                for a, c in atoms.items()
            ]
            parts += [(offset < 0, str(abs(offset)))] if offset else []
            parts.sort(key=lambda part: part[0])
            text = " ".join(f"{'-' if minus else '+'} {part}" for minus, part in parts)
            return text[2:] if text[0] == "+" else f"-({text[2:].replace(' - ', ' + ')})", _SUM
        case Expr("nonneg" | "iszero", (difference,)):
            left, right = index.sides(difference)
            sign = ">=" if expr.op == "nonneg" else "=="
            if left.is_const:
                left, right, sign = right, left, sign.replace(">", "<")
            return f"{operand(left, _SUM)} {sign} {operand(right, _SUM)}", _COMPARISON
        case Expr("lt" | "le" as op, (a, b)) if a.is_const:
            sign = ">" if op == "lt" else ">="
            return f"{operand(b, _SUM)} {sign} {operand(a)}", _COMPARISON
        case Expr("neg", (a,)):
            return f"-{operand(a, _SIGN)}", _SIGN
        case Expr("not", (a,)):
            return f"not {operand(a, _ATOM)}", _COMPARISON
        case Expr("select", (condition, a, b)):
            return f"{operand(a, _OR)} if {operand(condition, _OR)} else {operand(b)}", 0
        case Expr(op, (first, *rest)) if op in _INFIX:
            sign, level = _INFIX[op]
            operands = [operand(first, level), *(operand(arg, level + 1) for arg in rest)]
            return f" {sign} ".join(operands), level
    name = expr.dtype if expr.op == "cast" else expr.op
    if expr.op == "foreign":
        name = next((text for text in expr.value[1] if text), expr.value[0])
    elif expr.op == "reinterpret":
        name = f"{expr.dtype}_from_bits"
    return f"{name}({', '.join(map(operand, expr.args))})", _ATOM


def format_node(node: Node) -> str:
    if isinstance(node, Scan):
        names = ", ".join(tensor.name for tensor in node.outputs)
        lines = "\n".join(map(format_node, node.flattened()))
        return f"{names} = scan:\n{textwrap.indent(lines, '    ')}"
    if not (stage := node.equation):
        outputs, inputs = (", ".join(t.name for t in ts) for ts in (node.outputs, node.inputs))
        return f"{outputs} = opaque({inputs})"
    left = ", ".join(format_expr(tensor[stage.axes]) for tensor in stage.outputs)
    (where, *values), definitions = _format_together(stage.exprs)
    right = ", ".join(values)
    if stage.reducer:
        name = stage.reducer.kind
        if name == "custom":
            name = f"reduce<{', '.join(map(format_expr, stage.reducer.results))}>"
        ranges = ", ".join(f"{k.name} < {format_expr(k.extent)}" for k in stage.reduce_axes)
        condition = "" if stage.where is TRUE else f" where {where}"
        right = f"{name}({right} for {ranges}{condition})"
    return "\n    with ".join([f"{left} = {right}", *definitions])
