"""`torch.library`, beside PyTorch's."""

import pytest
import torch
from twins import as_in_torch

import refflow
from refflow.compat.supplied import library, operators


def parts(f):
    return (
        (torch.library, torch.ops.trial) if f is torch else (library, operators.namespace("trial"))
    )


@as_in_torch
def test_the_gradient_of_a_custom_op_is_the_registered_one(f):
    api, ops = parts(f)
    schema = "(Tensor x, int n=3) -> Tensor"
    op = api.custom_op("trial::scale", lambda x, n=3: x * n, mutates_args=(), schema=schema)
    x = f.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"trial.*scale"):
        op(x).sum().backward()
    op.register_autograd(
        lambda ctx, grad: (grad * (ctx.n + 2), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "n", inputs[1]),
    )
    (y := ops.scale(x)).sum().backward()
    return y.detach(), x.grad


@as_in_torch
def test_a_library_chooses_a_kernel_by_overload_and_device(f):
    api, ops = parts(f)
    with api._scoped_library("trial", "FRAGMENT") as lib:
        lib.define("shift.by(Tensor x, Tensor y) -> Tensor")
        lib.define("shift.n(Tensor x, int[] n=[1, 2], *, float scale=1.5) -> Tensor")
        lib.impl("shift.by", lambda x, y: x + y, "CompositeImplicitAutograd")
        lib.impl("shift.n", lambda x, n=(1, 2), scale=1.5: x + sum(n) * scale, "CPU")
        api.impl(lib, "shift.n", "Meta")(lambda x, n=(1, 2), scale=1.5: x[:1])
        x = f.ones(2)
        on_meta = ops.shift.n(x.to("meta"))
        return ops.shift(x, x), ops.shift(x), ops.shift.n(x, n=[4], scale=2), len(on_meta)


@as_in_torch
def test_a_schema_is_inferred_from_annotations(f):
    def function(
        x: f.Tensor,
        ys: list[f.Tensor],
        n: int | None = None,
        *,
        kind: f.dtype = f.int8,
        s: str = "a",
    ) -> tuple[f.Tensor, float]: ...

    return parts(f)[0].infer_schema(function, mutates_args=["ys"], op_name="trial")


def test_a_builtin_kernel_cannot_be_replaced_silently():
    with pytest.raises(NotImplementedError, match="replace the kernel of aten::add"):
        library.Library("aten", "IMPL").impl("add.Tensor", refflow.sub, "CPU")


def test_a_malformed_schema_is_refused():
    with pytest.raises(RuntimeError, match="not a schema"):
        library.Library("trial", "FRAGMENT").define("shift(Tensor x)")
