"""The inputs that a candidate runs on, and the outputs that it must give."""
