"""The exceptions of distributed jobs, under PyTorch's names."""


class DistError(RuntimeError):
    """The ranks could not start a job together, or their calls did not match."""


class DistBackendError(DistError):
    """A transfer failed, differed between ranks, timed out, or waited for a rank that has ended."""
