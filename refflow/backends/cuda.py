"""What scripts allow a GPU's matrix products. refflow keeps full precision whatever they say."""

from importlib.util import find_spec
from types import SimpleNamespace

matmul = SimpleNamespace(
    allow_tf32=False,
    allow_fp16_reduced_precision_reduction=True,
    allow_bf16_reduced_precision_reduction=True,
)


def is_built() -> bool:
    """Whether the packages for CUDA are installed, with or without a GPU."""
    return find_spec("cuda") is not None
