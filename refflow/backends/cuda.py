"""What scripts allow a GPU's matrix products. Sums of 16-bit floats are always held in float32."""

from importlib.util import find_spec

from refflow.core import switches


class _Matmul:
    allow_fp16_reduced_precision_reduction = True
    allow_bf16_reduced_precision_reduction = True

    @property
    def allow_tf32(self) -> bool:
        """Whether cuBLAS may round the factors of a float32 product to 10 bits of fraction."""
        return switches.get_float32_matmul_precision() != "highest"

    @allow_tf32.setter
    def allow_tf32(self, is_allowed: bool) -> None:
        switches.set_float32_matmul_precision("high" if is_allowed else "highest")

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        self.allow_tf32 = precision == "tf32"


matmul = _Matmul()


def is_built() -> bool:
    """Whether the packages for CUDA are installed, with or without a GPU."""
    return find_spec("cuda") is not None
