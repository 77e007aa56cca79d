import pytest
import torch


@pytest.fixture(autouse=True)
def validation_in_torch():
    """An earlier test may have used `torch.compile`, which turns validation off for the process."""
    torch.distributions.Distribution.set_default_validate_args(True)
