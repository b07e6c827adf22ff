"""Reverse-mode differentiation of TVM tensor expressions: TE in, TE out."""

from adjoint import rules as rules
from adjoint.api import DiffBuildingBlock, Jacobian, differentiate
from adjoint.checking import GradientMismatchError, GradientReport, check_gradients
from adjoint.errors import NotDifferentiableError
from adjoint.operators import collapse_sum_like, or_zero, stop_gradient
from adjoint.printing import equations
from adjoint.registry import register_gradient
from adjoint.result import DifferentiationResult

__all__ = [
    "DiffBuildingBlock",
    "DifferentiationResult",
    "GradientMismatchError",
    "GradientReport",
    "Jacobian",
    "NotDifferentiableError",
    "check_gradients",
    "collapse_sum_like",
    "differentiate",
    "equations",
    "or_zero",
    "register_gradient",
    "stop_gradient",
]
