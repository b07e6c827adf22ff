"""The configs of a CUDA kernel."""
