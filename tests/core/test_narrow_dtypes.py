"""The float8 dtypes and packed float4, compared with PyTorch's."""

import io

import numpy as np
import pytest
import safetensors.torch
import torch

import refflow
from refflow.serialization import load_safetensors, save_safetensors

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NARROW = [*FLOAT8, "float4_e2m1fn_x2"]


def every_byte(fw, name):
    return fw.arange(256).to(fw.uint8).view(16, 16).view(getattr(fw, name))


def bytes_of(fw, x):
    return x.view(fw.uint8).tolist()


@pytest.mark.parametrize("name", FLOAT8)
def test_casts_agree_with_torch_on_every_tie_and_its_neighbours(name):
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([high, high + 1, high - 1]).view(np.float32)
    ours, theirs = (fw.from_numpy(values).to(getattr(fw, name)) for fw in (refflow, torch))
    np.testing.assert_array_equal(ours.float().numpy(), theirs.float().numpy())
    is_number = ~theirs.float().isnan().numpy()
    found, expected = ours.view(refflow.uint8).numpy(), theirs.view(torch.uint8).numpy()
    np.testing.assert_array_equal(found[is_number], expected[is_number])


@pytest.mark.parametrize("name", FLOAT8)
def test_limits_are_those_of_the_values(name):
    values = every_byte(refflow, name).double().flatten()
    finite, info = values[values.isfinite()], refflow.finfo(getattr(refflow, name))
    assert (finite.min(), finite.max()) == (info.min, info.max)
    assert finite[finite > 1].min() == 1 + info.eps
    assert info.tiny == torch.finfo(getattr(torch, name)).tiny


@pytest.mark.parametrize("name", NARROW)
def test_moving_elements_keeps_their_bits(name):
    def moved(fw):
        x = every_byte(fw, name)
        blank = fw.zeros(1, 16, dtype=x.dtype)
        return bytes_of(fw, fw.cat([x.T.contiguous(), x[3:5].clone(), blank]))

    assert moved(refflow) == moved(torch)


@pytest.mark.parametrize("other", ["float32", "int8", "bool", "float8_e5m2"])
def test_a_narrow_dtype_is_never_promoted(other):
    x = refflow.ones(2).to(refflow.float8_e4m3fn)
    with pytest.raises(RuntimeError, match="no promotion"):
        x * refflow.ones(2).to(getattr(refflow, other))
    assert (x * x).dtype is refflow.result_type(x, 1.5) is x.dtype


def test_a_gradient_passes_through_a_float8_cast():
    x = refflow.tensor([0.3, 1000.0], requires_grad=True)
    y = x.to(refflow.float8_e4m3fn).float()
    (2 * y).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0.3125, 448.0], [2.0, 2.0])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.float(),
        lambda x: x.to(refflow.uint8),
        lambda x: refflow.ones(2, dtype=refflow.uint8).to(x.dtype),
        lambda x: x + x,
        lambda x: x.sort(),
        lambda x: x.tolist(),
        refflow.ones_like,
    ],
)
def test_packed_float4_is_not_mistaken_for_numbers(use):
    with pytest.raises(NotImplementedError, match="packs two numbers"):
        use(every_byte(refflow, "float4_e2m1fn_x2"))


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(("source", "target"), [(torch, refflow), (refflow, torch)])
def test_checkpoints_and_dlpack_carry_every_byte(name, source, target):
    x, file = every_byte(source, name), io.BytesIO()
    source.save(x, file)
    for arrived in (target.load(io.BytesIO(file.getvalue())), target.from_dlpack(x)):
        assert arrived.dtype is getattr(target, name)
        assert bytes_of(target, arrived) == bytes_of(source, x)


@pytest.mark.parametrize("name", NARROW)
def test_safetensors_agree_with_the_library(name, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save_safetensors({"x": every_byte(refflow, name)}, ours)
    safetensors.torch.save_file({"x": every_byte(torch, name)}, theirs)
    expected = bytes_of(torch, every_byte(torch, name))
    for fw, x in (torch, safetensors.torch.load_file(ours)), (refflow, load_safetensors(theirs)):
        assert x["x"].dtype is getattr(fw, name)
        assert bytes_of(fw, x["x"]) == expected


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_tensor_prints_as_in_torch(name):
    ours, theirs = (repr(every_byte(fw, name)[3, :4]) for fw in (refflow, torch))
    assert ours == theirs.replace("torch", "refflow")
