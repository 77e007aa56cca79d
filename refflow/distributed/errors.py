"""What goes wrong between ranks, under PyTorch's names."""


class DistError(RuntimeError):
    """The ranks could not meet, or could not agree."""


class DistBackendError(DistError):
    """A transfer failed, ran out of time, or waited for a rank that has ended."""
