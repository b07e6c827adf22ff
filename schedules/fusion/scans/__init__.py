"""The passes for scans, in order: `chunks`, `cycles`, `consumers`, `checkpoints` and `sweep`."""
