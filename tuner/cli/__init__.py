"""The te-adjoint command."""
