"""Reverse-mode differentiation of TVM tensor expressions: TE in, TE out."""

from adjoint.api import DiffBuildingBlock, Jacobian, differentiate
from adjoint.checking.differences import GradientMismatchError, GradientReport, check_gradients
from adjoint.errors import NotDifferentiableError
from adjoint.forward import jvp
from adjoint.operators import collapse_sum_like, or_zero, stop_gradient
from adjoint.printing import equations
from adjoint.result import DifferentiationResult
from adjoint.rules import cumulative, scatter, sorting  # noqa: F401  (they register their rules)
from adjoint.rules.registry import register_gradient
from adjoint.running import cummax, logcumsumexp
from adjoint.scans import scan

__all__ = [
    "DiffBuildingBlock",
    "DifferentiationResult",
    "GradientMismatchError",
    "GradientReport",
    "Jacobian",
    "NotDifferentiableError",
    "check_gradients",
    "collapse_sum_like",
    "cummax",
    "differentiate",
    "equations",
    "jvp",
    "logcumsumexp",
    "or_zero",
    "register_gradient",
    "scan",
    "stop_gradient",
]
