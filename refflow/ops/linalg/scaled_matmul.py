"""Matrix products of quantised operands: float8 and float4 with scales, and 8-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.linalg.matmul import mismatch


class ScalingType(Enum):
    """Which elements of an operand share a scale. Blocks extend along the contracted dim."""

    TensorWise = 0
    RowWise = 1
    BlockWise1x16 = 2
    BlockWise1x32 = 3
    BlockWise1x128 = 4
    BlockWise128x128 = 5


class SwizzleType(Enum):
    """Whether block scales are stored row by row, or in the 128 by 4 tiles of NVIDIA's GPUs."""

    NO_SWIZZLE = 0
    SWIZZLE_32_4_4 = 1


# The rows and columns of a block, and the dtype of its scale.
_BLOCKS = {
    ScalingType.BlockWise1x16: (1, 16, dtypes.float8_e4m3fn),
    ScalingType.BlockWise1x32: (1, 32, dtypes.float8_e8m0fnu),
    ScalingType.BlockWise1x128: (1, 128, dtypes.float32),
    ScalingType.BlockWise128x128: (128, 128, dtypes.float32),
}
_FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Scaling = tuple[Tensor, ScalingType, SwizzleType]


@op("nn.functional.")
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    scale_recipe_a: Any,
    scale_b: Tensor | Sequence[Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    output_dtype: dtypes.dtype | None = dtypes.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `(mat_a · scale_a) @ (mat_b · scale_b) + bias` for float8 or float4 matrices.

    Each scale has a `ScalingType` as its recipe. Lists apply several levels of scales, as NVFP4
    does with a scale per block and one per tensor. For an M by K operand, or the transpose of
    `mat_b`, block scales have the shape (M, K / block). Those of 128 by 128 blocks have the shape
    (K / 128, M / 128), where the first size may be padded to a multiple of 4.

    The sum is accumulated in float32 and rounded once, whatever `use_fast_accum` says.
    """
    if tuple(contraction_dim) not in ((), (1, 0), (-1, -2)):
        raise ValueError(f"contraction_dim must be (1, 0), not {tuple(contraction_dim)}")
    _check_matrices(mat_a, mat_b, ValueError)
    left = _scalings(scale_a, scale_recipe_a, swizzle_a)
    right = _scalings(scale_b, scale_recipe_b, swizzle_b)
    return _scaled_product(mat_a, mat_b, left, right, bias, output_dtype)


@op()
def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: dtypes.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `scaled_mm`, with the recipes inferred from the shapes and dtypes of the scales.

    float32 scales are single numbers, a column (M, 1) and a row (1, N), or one per block of 1 by
    128 or 128 by 128, laid out like their operand. float8 scales are swizzled block scales, or
    unswizzled ones if there are too few for that. The result has `input`'s dtype by default.

    >>> a = refflow.tensor([[1.0, 2.0]]).to(refflow.float8_e4m3fn)
    >>> half = refflow.tensor(0.5)
    >>> refflow._scaled_mm(a, a.T, half, half, out_dtype=refflow.float32)
    tensor([[1.2500]])
    """
    if (out_dtype or input.dtype).is_narrow and scale_result is not None and scale_result != 1:
        raise NotImplementedError(
            "scale_result must be 1, because PyTorch applies it on some devices and not on others"
        )
    _check_matrices(input, mat2)
    left = _inferred_scaling(input, scale_a, "scale_a")
    right = _inferred_scaling(mat2.T, scale_b.T if _is_matrix(scale_b) else scale_b, "scale_b")
    return _scaled_product(input, mat2, [left], [right], bias, out_dtype)


@op(out=True)
def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiplies an int8 or uint8 matrix by an int8 matrix exactly, and returns int32."""
    _check_matrices(input, mat2)
    if input.dtype not in (dtypes.int8, dtypes.uint8) or mat2.dtype is not dtypes.int8:
        raise RuntimeError(f"expected int8 matrices, not {input.dtype.name} and {mat2.dtype.name}")
    # float32 adds up 512 of these products without rounding, and has the fastest kernels.
    total = input.new_zeros(input.shape[0], mat2.shape[1], dtype=dtypes.int32)
    if total.is_meta:  # There are no values, and each piece would take memory.
        return total
    for left, right in zip(input.split(512, 1), mat2.split(512, 0), strict=True):
        total += (left.float() @ right.float()).int()
    return total


def _check_matrices(a: Tensor, b: Tensor, error: type[Exception] = RuntimeError) -> None:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise error(str(mismatch(a, b)))


def _scaled_product(
    a: Tensor,
    b: Tensor,
    scales_of_a: Sequence[Scaling],
    scales_of_b: Sequence[Scaling],
    bias: Tensor | None,
    dtype: dtypes.dtype | None,
) -> Tensor:
    if not (a.dtype.is_narrow and b.dtype.is_narrow):
        raise ValueError(f"expected float8 or float4, not {a.dtype.name} and {b.dtype.name}")
    if bias is not None and bias.numel() != b.shape[1]:
        raise RuntimeError(f"bias must have {b.shape[1]} elements, not {bias.numel()}")
    left, row_scales = _dequantized(a, scales_of_a)
    right, column_scales = _dequantized(b.T, scales_of_b)
    product = left @ right.T
    for scale in (*row_scales, *(each.T for each in column_scales)):
        product = product * scale
    return (product if bias is None else product + bias.float().flatten()).to(dtype or a.dtype)


def _dequantized(x: Tensor, scalings: Sequence[Scaling]) -> tuple[Tensor, list[Tensor]]:
    """Returns `x` in float32 times its block scales, and the scales that apply after the sum."""
    values = _unpacked(x) if x.dtype is dtypes.float4_e2m1fn_x2 else x.float()
    (rows, columns), outer = values.shape, []
    for scale, recipe, swizzle in scalings:
        dtype = _BLOCKS[recipe][2] if recipe in _BLOCKS else dtypes.float32
        if scale.dtype is not dtype:
            raise ValueError(f"a {recipe.name} scale must be {dtype.name}, not {scale.dtype.name}")
        if recipe in _BLOCKS:
            height, width, _ = _BLOCKS[recipe]
            grid = _block_scales(scale.float(), recipe, swizzle, rows, columns)
            each = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)
            values = values * each[:rows, :columns]
        elif scale.numel() == (rows if recipe is ScalingType.RowWise else 1):
            outer.append(scale.reshape(scale.numel(), 1))
        else:
            raise _wrong_shape(scale, recipe, rows, columns)
    return values, outer


def _unpacked(x: Tensor) -> Tensor:
    """Splits each byte into two float32 values along dim 1. The low four bits come first."""
    table = x.new_tensor(_FLOAT4_MAGNITUDES, dtype=dtypes.float32)
    pairs = x.view(dtypes.uint8).long().unsqueeze(2)
    codes = pairs >> pairs.new_tensor([0, 4]) & 15
    return (table[codes & 7] * (1 - 2 * (codes >> 3))).flatten(1)


def _block_scales(
    scale: Tensor, recipe: ScalingType, swizzle: SwizzleType, rows: int, columns: int
) -> Tensor:
    """Returns the scales as a matrix with one element for each block."""
    height, width, _ = _BLOCKS[recipe]
    down, across = _ceil_div(rows, height), _ceil_div(columns, width)
    if swizzle is SwizzleType.SWIZZLE_32_4_4:
        tiles = _ceil_div(down, 128), _ceil_div(across, 4)
        if scale.numel() == tiles[0] * tiles[1] * 512:
            ordered = scale.reshape(*tiles, 32, 4, 4).permute(0, 3, 2, 1, 4)
            return ordered.reshape(128 * tiles[0], 4 * tiles[1])[:down, :across]
    elif recipe is ScalingType.BlockWise128x128:
        if scale.shape in ((across, down), (4 * _ceil_div(across, 4), down)):
            return scale[:across].T
    elif scale.shape in ((down, across), (down * across,)):
        return scale.reshape(down, across)
    raise _wrong_shape(scale, recipe, rows, columns)


def _wrong_shape(scale: Tensor, recipe: ScalingType, rows: int, columns: int) -> ValueError:
    return ValueError(
        f"a {recipe.name} scale of shape {tuple(scale.shape)} does not fit an operand with "
        f"{rows} vectors of length {columns}"
    )


def _scalings(scales: Any, recipes: Any, swizzles: Any) -> list[Scaling]:
    scales, recipes, swizzles = (
        list(each) if isinstance(each, tuple | list) else [] if each is None else [each]
        for each in (scales, recipes, swizzles)
    )
    if len(scales) != len(recipes):
        raise ValueError(f"got {len(scales)} scales for {len(recipes)} recipes")
    swizzles += [SwizzleType.NO_SWIZZLE] * (len(scales) - len(swizzles))
    levels = zip(scales, recipes, swizzles, strict=False)
    return [(scale, ScalingType(recipe), SwizzleType(order)) for scale, recipe, order in levels]


def _is_matrix(scale: Tensor) -> bool:
    return scale.ndim == 2 and not scale.dtype.is_narrow


def _inferred_scaling(x: Tensor, scale: Tensor, name: str) -> Scaling:
    rows, columns = x.shape[0], x.shape[1] * (2 if x.dtype is dtypes.float4_e2m1fn_x2 else 1)
    for recipe in (ScalingType.BlockWise1x16, ScalingType.BlockWise1x32):
        _, width, dtype = _BLOCKS[recipe]
        if scale.dtype is dtype:
            tiles = _ceil_div(rows, 128) * _ceil_div(columns, 4 * width)
            return scale, recipe, SwizzleType(int(scale.numel() == 512 * tiles))
    plain, blocks = SwizzleType.NO_SWIZZLE, _ceil_div(columns, 128)
    if scale.numel() == 1:
        return scale, ScalingType.TensorWise, plain
    if scale.shape == (rows, 1):
        return scale, ScalingType.RowWise, plain
    if scale.shape == (rows, blocks):
        return scale, ScalingType.BlockWise1x128, plain
    if scale.shape == (_ceil_div(rows, 128), blocks):
        return scale.T, ScalingType.BlockWise128x128, plain
    raise ValueError(
        f"{name} has {scale.numel()} elements, whose shape fits neither one scale per tensor, nor "
        "one per row or column, nor one per block of 128"
    )


def _ceil_div(size: int, block: int) -> int:
    return -(-size // block)
