"""Products of quantised matrices, compared with PyTorch and with dequantising in NumPy."""

import ml_dtypes
import numpy as np
import pytest
import torch

import refflow
from refflow.nn.functional import ScalingType, SwizzleType, scaled_mm

RANDOM = np.random.default_rng(0)


def float8(fw, values, name="float8_e4m3fn"):
    return fw.tensor(values).to(getattr(fw, name))


def swizzled(scales):
    """Places each scale by the formula for its offset within NVIDIA's 128 by 4 tiles."""
    across = -(-scales.shape[1] // 4)
    flat = np.ones(-(-scales.shape[0] // 128) * across * 512)
    for (row, column), scale in np.ndenumerate(scales):
        tile = row // 128 * across + column // 4
        flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scale
    return flat


@pytest.mark.parametrize("shapes", [((), ()), ((5, 1), (1, 3))])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_tensor_and_row_scales_agree_with_torch(shapes, dtype):
    a, b, bias = RANDOM.normal(size=(5, 32)), RANDOM.normal(size=(3, 32)), RANDOM.normal(size=3)
    scales = [2.0 ** RANDOM.integers(-2, 3, shape) for shape in shapes]

    def product(fw):
        numbers = [fw.tensor(each).float() for each in (*scales, bias)]
        operands = float8(fw, a), float8(fw, b).T
        return fw._scaled_mm(*operands, *numbers, out_dtype=getattr(fw, dtype)).float().numpy()

    np.testing.assert_allclose(product(refflow), product(torch), rtol=1e-6)


@pytest.mark.parametrize("swizzle", list(SwizzleType))
def test_mxfp8_scales_each_block_of_32(swizzle):
    a, b = (float8(refflow, RANDOM.normal(size=(rows, 160))) for rows in (130, 7))
    scales = [2.0 ** RANDOM.integers(-4, 5, (rows, 5)) for rows in (130, 7)]
    left, right = (
        x.double().numpy() * s.repeat(32, 1) for x, s in zip((a, b), scales, strict=True)
    )
    sa, sb = (
        float8(refflow, swizzled(s) if swizzle.value else s, "float8_e8m0fnu") for s in scales
    )
    recipe = ScalingType.BlockWise1x32
    found = scaled_mm(a, b.T, sa, recipe, sb, recipe, swizzle, swizzle, None, refflow.float32)
    np.testing.assert_allclose(found.numpy(), left @ right.T, rtol=1e-5, atol=1e-3)
    assert refflow.equal(found, refflow._scaled_mm(a, b.T, sa, sb, out_dtype=refflow.float32))


def test_nvfp4_applies_a_block_scale_and_a_tensor_scale():
    codes = [RANDOM.integers(0, 16, (rows, 64), np.uint8) for rows in (4, 6)]
    scales = [RANDOM.integers(1, 8, (rows, 4)) / 4 for rows in (4, 6)]
    left, right = (
        x.view(ml_dtypes.float4_e2m1fn).astype(float) * s.repeat(16, 1)
        for x, s in zip(codes, scales, strict=True)
    )
    a, b = (
        refflow.tensor(x[:, ::2] | x[:, 1::2] << 4).view(refflow.float4_e2m1fn_x2) for x in codes
    )
    sa, sb = ([float8(refflow, s), refflow.tensor(0.5)] for s in scales)
    recipes = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    found = scaled_mm(a, b.T, sa, recipes, sb, recipes, output_dtype=refflow.float32)
    np.testing.assert_array_equal(found.numpy(), left @ right.T / 4)


def test_blocks_of_128_may_be_ragged():
    a, b = (float8(refflow, RANDOM.normal(size=shape)) for shape in ((3, 300), (300, 200)))
    sa, sb = (RANDOM.uniform(0.5, 2, shape).astype(np.float32) for shape in ((3, 3), (3, 2)))
    left = a.double().numpy() * sa.repeat(128, 1)[:, :300]
    right = b.double().numpy() * sb.repeat(128, 0).repeat(128, 1)[:300, :200]
    sa, sb = refflow.tensor(sa), refflow.tensor(sb)
    found = refflow._scaled_mm(a, b, sa, sb, out_dtype=refflow.float32)
    np.testing.assert_allclose(found.numpy(), left @ right, rtol=1e-5, atol=1e-4)
    recipes = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
    named = scaled_mm(a, b, sa, recipes[0], sb, recipes[1], output_dtype=refflow.float32)
    assert refflow.equal(found, named)


def test_a_scale_of_the_wrong_shape_is_refused():
    a = float8(refflow, np.ones((4, 4)))
    with pytest.raises(ValueError, match="scale_b has 3 elements"):
        refflow._scaled_mm(a, a, refflow.ones(()), refflow.ones(1, 3))


def test_int_mm_is_exact_where_float32_would_round():
    a, b = RANDOM.integers(200, 256, (3, 5000), np.uint8), np.full((5000, 2), -127, np.int8)
    found = refflow._int_mm(refflow.tensor(a), refflow.tensor(b))
    assert found.dtype is refflow.int32
    assert found.tolist() == (a.astype(int) @ b.astype(int)).tolist()
