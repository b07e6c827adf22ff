"""The back end behind `torch.compile(backend="te_adjoint")`."""

from tuner.dynamo.backend import Explanation, compile_graph, explain

__all__ = ["Explanation", "compile_graph", "explain"]
