"""What the tuner raises and warns, beside ValueError and TypeError for bad arguments."""


class LogError(ValueError):
    """A file cannot be read as a tuning log."""


class LogWarning(UserWarning):
    """A line of a log was skipped, or a log had nothing for a kernel."""


class HardwareError(RuntimeError):
    """This machine cannot run the kernel."""


class TuningError(RuntimeError):
    """Tuning could not measure any valid candidate."""


class CostWarning(UserWarning):
    """A gradient takes far more work than its forward pass."""
