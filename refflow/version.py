"""The version of refflow."""

__version__ = "0.1.0"
cuda: str | None = None  # refflow is not built against CUDA. It compiles its kernels at run time.
