"""The CUDA backend: kernels from `cuda_src/`, compiled by NVRTC and launched through cuda-python.

`kernels/` says what runs on the GPU, and `runtime/` runs it. Importing a module of `kernels/`
registers its kernels. NVIDIA's packages are not imported until the backend starts.
"""

from refflow._cuda.kernels import formulas, indexing, optimizers, random, shape  # noqa: F401
from refflow._cuda.kernels.linalg import inverse, matmul  # noqa: F401
from refflow._cuda.kernels.nn import (  # noqa: F401
    attention,
    convolution,
    embedding_bag,
    losses,
    normalization,
    rnn,
    windows,
)
from refflow._cuda.kernels.reductions import cumulative, sorting, statistics  # noqa: F401
from refflow._cuda.kernels.table import backend

__all__ = ["backend"]
