"""The processes that build, check and time candidates. This file loads no TVM."""
