"""PyTorch's own sparse samples. Loading its database is slow, so `make test-all` runs them."""

import unittest

import numpy as np
import pytest
import torch

import refflow

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::UserWarning")]


def ours(x):
    if isinstance(x, torch.dtype | torch.layout):
        return getattr(refflow, str(x).removeprefix("torch."))
    if isinstance(x, torch.device):
        return str(x)
    if not isinstance(x, torch.Tensor):
        return x
    if x.layout is torch.strided:
        return refflow.tensor(x.numpy(force=True))
    if x.is_sparse:
        parts = ours(x._indices()), ours(x._values())
        return refflow.sparse_coo_tensor(*parts, x.shape, is_coalesced=x.is_coalesced())
    is_csr = x.layout is torch.sparse_csr
    indices = (x.crow_indices(), x.col_indices()) if is_csr else (x.ccol_indices(), x.row_indices())
    parts = map(ours, (*indices, x.values()))
    return refflow.sparse_compressed_tensor(*parts, x.shape, layout=ours(x.layout))


def samples_of(info, layout, dtype):
    try:
        return list(info.sample_inputs_sparse(layout, "cpu", dtype))
    except (NotImplementedError, unittest.SkipTest):  # PyTorch then converts the dense samples.
        samples = list(info.sample_inputs("cpu", dtype)) if layout is torch.sparse_coo else []
        for sample in samples:
            sample.input = sample.input.to_sparse()
        return samples


def check(info, sample):
    try:
        wanted = info.op(sample.input, *sample.args, **sample.kwargs)
        dense = wanted.to_dense().numpy(force=True)
    except (RuntimeError, NotImplementedError):
        return 0
    name = info.name.rpartition(".")[2]
    function = getattr(refflow, name, None) or getattr(refflow.Tensor, name)
    keywords = {key: ours(value) for key, value in sample.kwargs.items()}
    found = function(*map(ours, (sample.input, *sample.args)), **keywords)
    facts = ours(wanted.layout), ours(wanted.dtype), tuple(wanted.shape)
    assert (found.layout, found.dtype, found.shape) == facts, (name, sample)
    if name != "randn_like":
        np.testing.assert_allclose(found.to_dense().numpy(), dense, 1e-4, 1e-4, err_msg=name)
    return 1


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.int64, torch.complex128, torch.bool], ids=str
)
def test_ops_agree_with_torch_on_its_sparse_samples(layout, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    layout, checked = getattr(torch, f"sparse_{layout}"), 0
    for info in op_db:
        is_sampled = info.supports_sparse_layout(layout) and not info.name.startswith("masked.")
        if is_sampled and info.supports_dtype(dtype, "cpu"):
            checked += sum(check(info, sample) for sample in samples_of(info, layout, dtype))
    assert checked > 50
