import threading
import warnings

import pytest
import torch
from twins import as_in_torch, counting

import refflow
from refflow import oracle
from refflow.core.dispatch.op import OPS
from refflow.core.trees import tree_map
from refflow.oracle.case import Input, Named
from refflow.oracle.cases import public_ops
from refflow.oracle.targets.module import ModuleTarget
from refflow.transforms.autocast import POLICIES


def result_dtypes(target, library, case, dtype):
    def convert(argument):
        if isinstance(argument, Input):
            x = target.make(argument)
            return x.to(getattr(library, dtype)) if x.dtype is library.float32 else x
        return target.find(argument.name) if isinstance(argument, Named) else argument

    path, args, kwargs = target.spell(case)
    args, kwargs = tree_map(convert, (args, dict(kwargs)))
    with library.autocast("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        returned = target._call(path, args, kwargs)
    results = returned if isinstance(returned, tuple | list) else [returned]
    return [str(x.dtype).partition(".")[2] for x in results if isinstance(x, library.Tensor)]


# PyTorch happens to lower a product inside these. docs/differences.md lists them.
KEPT_WIDE = {"cov", "corrcoef", "svd_lowrank", "pca_lowrank", "lobpcg", "linalg.pinv"}
KEPT_WIDE |= {"matrix_power", "nn.functional.affine_grid", "affine_grid_generator"}


def test_every_op_gives_the_dtypes_that_it_does_in_torch():
    theirs, ours, differing = ModuleTarget("torch"), ModuleTarget("refflow"), []
    for op in sorted({*public_ops()} - KEPT_WIDE):
        case = oracle.cases_of(op)[0]
        for dtype in ("float32", "bfloat16"):
            try:
                expected = result_dtypes(theirs, torch, case, dtype)
            except Exception:
                continue
            try:
                found = result_dtypes(ours, refflow, case, dtype)
            except Exception as error:
                found = error
            if found != expected:
                differing.append(f"{op} of {dtype}: {found}, not {expected}")
    assert not differing, "\n".join(differing)


def test_the_policies_name_only_ops_that_exist():
    assert {op for table in POLICIES.values() for op in table} <= set(OPS.values())


@as_in_torch
def test_a_form_that_writes_is_left_alone(library):
    x, out = counting(library, 2, 2, dtype="float32"), library.empty(2, 2)
    with library.autocast("cpu"):
        return library.mm(x, x, out=out), x.clone().addmm_(x, x), x @ x


def test_autocast_belongs_to_one_thread():
    x, seen = refflow.ones(2, 2), []
    with refflow.autocast("cpu"):
        other = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        other.start()
        other.join()
        assert [*seen, (x @ x).dtype] == [refflow.float32, refflow.bfloat16]


@pytest.mark.parametrize("cast", [False, True])
@as_in_torch
def test_a_custom_function_runs_both_passes_under_one_autocast(library, cast):
    seen = []

    class Square(library.autograd.Function):
        @staticmethod
        @library.amp.custom_fwd(device_type="cpu", cast_inputs=library.float32 if cast else None)
        def forward(ctx, x):
            seen.append((x.dtype, library.is_autocast_enabled("cpu")))
            return x @ x

        @staticmethod
        @library.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            seen.append(library.is_autocast_enabled("cpu"))
            return grad @ grad

    x = counting(library, 2, 2, dtype="bfloat16", grad=True)
    with library.autocast("cpu"):
        y = Square.apply(x)
    y.sum().backward()
    return seen, y, x.grad
