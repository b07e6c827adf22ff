"""What compiled CPU code takes from its process: threads and scratch memory."""
