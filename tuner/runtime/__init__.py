"""Calls, saves and loads compiled kernels. Deployment needs nothing above this."""
