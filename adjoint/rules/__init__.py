"""The derivatives of scalar functions, reductions and opaque operators."""
