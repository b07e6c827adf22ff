"""The only files of the expression layer that touch TVM."""
