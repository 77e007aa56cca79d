"""The CUDA backend: kernels from `cuda_src/`, compiled by NVRTC and launched through cuda-python.

`kernels` lists what runs on the GPU, and `residency` says when bytes move. NVIDIA's packages are
not imported until the backend starts.
"""

from refflow._cuda import kernels, products
from refflow._cuda.table import backend

__all__ = ["backend", "kernels", "products"]
