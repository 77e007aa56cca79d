"""PyTorch's private helpers and second names, as far as libraries call them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import refflow
from refflow.autograd.grad_mode import _DecoratorContextManager
from refflow.compat.supplied.fx.tracing import Proxy
from refflow.core.autograd.hooks import RemovableHandle
from refflow.core.dispatch import function_modes
from refflow.core.dispatch.primitive_modes import function_transforms
from refflow.core.tensor import Tensor, dtypes
from refflow.graph import OptimizedModule
from refflow.nn.modules import global_hooks
from refflow.ops.creation.conversion import parse_targets
from refflow.ops.random.standard_gamma import _dirichlet_grad
from refflow.ops.reductions.extrema import ValuesAndIndices
from refflow.torch_version import TorchVersion

Message = Callable[[], str] | None


def _assert(condition: Any, message: str) -> None:
    if isinstance(condition, Proxy):
        condition.__torch_function__(_assert, (), (condition, message))
    elif not condition:
        raise AssertionError(message)


def _check_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    if not cond:
        raise error_type(message() if message else "a check failed")


def _check(cond: Any, message: Message = None) -> None:
    _check_with(RuntimeError, cond, message)


def _check_tensor_all_with(
    error_type: type[Exception], cond: Tensor, message: Message = None
) -> None:
    _check_with(error_type, cond.all(), message)


def _check_tensor_all(cond: Tensor, message: Message = None) -> None:
    _check(cond.all(), message)


def _assert_async(tensor: Tensor, assert_msg: str = "an assertion failed") -> None:
    _check(tensor, lambda: assert_msg)


def _softmax_backward_data(grad: Tensor, output: Tensor, dim: int, dtype: dtypes.dtype) -> Tensor:
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(dtype)


def _shape_as_tensor(x: Tensor) -> Tensor:
    return refflow.tensor(x.shape, dtype=dtypes.int64)


def _convert_indices_from_coo_to_csr(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """Returns where each row starts among sorted row indices."""
    edges = refflow.arange(size + 1, device=rows.device)
    return refflow.searchsorted(rows.contiguous(), edges, out_int32=out_int32)


def _flatten_dense_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return refflow.cat([each.reshape(-1) for each in tensors])


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in tensors])
    return [part.view_as(each) for part, each in zip(parts, tensors, strict=True)]


def _is_batched(x: Tensor) -> bool:
    return any(mode.all_samples(x) is not x for mode in function_transforms())


def _global_hooks() -> dict[str, Any]:
    tables = {
        f"{kind}_registration": global_hooks.on_registration[f"_{kind}s"]
        for kind in ("buffer", "module", "parameter")
    }
    for kind in "backward", "backward_pre", "forward", "forward_pre":
        tables[kind] = getattr(global_hooks, kind)
    return {f"nn.modules.module._global_{kind}_hooks": table for kind, table in tables.items()}


def _parse_to(
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> tuple[Any, ...]:
    return *parse_targets(targets, device, dtype)[:2], non_blocking, memory_format


def names() -> dict[str, Any]:
    checks = _assert, _assert_async, _check, _check_with, _check_tensor_all, _check_tensor_all_with
    gradients = _dirichlet_grad, _softmax_backward_data
    others = _convert_indices_from_coo_to_csr, _shape_as_tensor
    by_rank = "max min median mode sort topk kthvalue cummax cummin"
    return {
        **{function.__name__: function for function in (*checks, *gradients, *others)},
        **_global_hooks(),
        **{f"sym_{name}": getattr(builtins, name) for name in ("int", "float", "max", "min")},
        **{f"return_types.{name}": ValuesAndIndices for name in by_rank.split()},
        **{f"_C.{name}": getattr(refflow, name) for name in ("Generator", "Size", "device")},
        "_C.DisableTorchFunction": function_modes.DisableTorchFunction,
        "_C.DisableTorchFunctionSubclass": function_modes.DisableTorchFunctionSubclass,
        "_C._disabled_torch_function_impl": classmethod(function_modes.disabled),
        "_C._has_torch_function": refflow.overrides.has_torch_function,
        "_C._has_torch_function_unary": refflow.overrides.has_torch_function_variadic,
        "_C._has_torch_function_variadic": refflow.overrides.has_torch_function_variadic,
        "_C._nn._parse_to": _parse_to,
        "_C._are_functorch_transforms_active": lambda: bool(function_transforms()),
        # Inside a transform, any tensor may carry a batch or a tangent.
        "_C._functorch.is_functorch_wrapped_tensor": lambda x: bool(function_transforms()),
        "_C._functorch.is_batchedtensor": _is_batched,
        "_is_all_true": Tensor.all,
        "_tensor.Tensor": Tensor,
        "_utils._element_size": lambda dtype: dtype.itemsize,
        "_utils._flatten_dense_tensors": _flatten_dense_tensors,
        "_utils._unflatten_dense_tensors": _unflatten_dense_tensors,
        "_weight_norm": lambda v, g, dim=0: v * (g / refflow.norm_except_dim(v, 2, dim)),
        "get_autocast_cpu_dtype": lambda: refflow.get_autocast_dtype("cpu"),
        "get_autocast_gpu_dtype": lambda: refflow.get_autocast_dtype("cuda"),
        "is_autocast_cpu_enabled": lambda: refflow.is_autocast_enabled("cpu"),
        "legacy_contiguous_format": refflow.contiguous_format,
        "nn.functional.Tensor": Tensor,
        "torch": refflow,
        "_dynamo.eval_frame.OptimizedModule": OptimizedModule,
        "utils._contextlib._DecoratorContextManager": _DecoratorContextManager,
        "utils.hooks.RemovableHandle": RemovableHandle,
        "torch_version.TorchVersion": TorchVersion,
        "types.Device": refflow.device | str | int | None,
        "types.Number": dtypes.Number,
        "types._device": refflow.device,
        "types._dtype": dtypes.dtype,
        "types._size": Sequence[int],
    }
