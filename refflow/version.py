"""Which refflow this is."""

__version__ = "0.1.0"
cuda: str | None = None  # refflow is not built against CUDA: its kernels are compiled when needed
