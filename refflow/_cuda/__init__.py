"""The CUDA backend: kernels from `cuda_src/`, compiled by NVRTC and launched through cuda-python.

`kernels/` says what runs on the GPU, and `runtime/` runs it. Importing a module of `kernels/`
registers its kernels. NVIDIA's packages are not imported until the backend starts.
"""

from refflow._cuda.kernels import (  # noqa: F401
    cufft,
    formulas,
    indexing,
    optimizers,
    random,
    shape,
    special,
    tensor_lists,
)
from refflow._cuda.kernels.linalg import cublas, cusolver, inverse, matmul  # noqa: F401
from refflow._cuda.kernels.nn import (  # noqa: F401
    convolution,
    cudnn,
    cudnn_attention,
    embedding_bag,
    losses,
    normalization,
    rnn,
    windows,
)
from refflow._cuda.kernels.reductions import cumulative, sorting, statistics  # noqa: F401
from refflow._cuda.kernels.table import backend
from refflow._cuda.runtime.libraries import Library

__all__ = ["backend", "libraries"]


def libraries() -> list[Library]:
    return [cublas.library, cudnn.library, cusolver.library, cufft.library]
