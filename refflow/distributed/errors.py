"""What goes wrong between ranks, under PyTorch's names."""


class DistError(RuntimeError):
    """The ranks could not meet, or could not agree."""


class DistBackendError(DistError):
    """A transfer failed, differed between ranks, timed out, or waited for a rank that has ended."""
