"""From a program and its configs to a kernel."""
