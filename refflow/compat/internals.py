"""PyTorch's private helpers and second names, as far as libraries use them. These do work."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import refflow
from refflow.core import random, trees
from refflow.core.dispatch import function_modes
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.creation.conversion import parse_targets
from refflow.ops.reductions.extrema import ValuesAndIndices
from refflow.torch_version import TorchVersion

Message = Callable[[], str] | None


def _assert(condition: Any, message: str) -> None:
    if not condition:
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


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    found: Tensor = refflow.distributions.Dirichlet(concentration).sample()
    return found


def _parse_to(
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> tuple[Any, ...]:
    return *parse_targets(targets, device, dtype)[:2], non_blocking, memory_format


def get_device_module(device: Any = None) -> Any:
    return getattr(refflow, refflow.device(device or current_accelerator() or "cpu").type)


def current_accelerator(check_available: bool = False) -> refflow.device | None:
    return refflow.device("cuda") if refflow.cuda.is_available() else None


class _DefaultGenerators:
    """One for each GPU. They are counted when somebody asks, since that loads the driver."""

    def __len__(self) -> int:
        return refflow.cuda.device_count()

    def __getitem__(self, index: int) -> refflow.Generator:
        return random.cuda_generator(range(len(self))[index])


def _trees() -> dict[str, Any]:
    public = "SUPPORTED_NODES", "Context", "TreeSpec", "register_pytree_node"
    found = {name: x for name, x in vars(trees).items() if name in public or name[:5] == "tree_"}
    return found | {
        "PyTree": Any,
        "_register_pytree_node": trees.register_pytree_node,
        "_dict_flatten": trees.flatten_dict,
        "_dict_unflatten": trees.unflatten_dict,
        "_dict_flatten_with_keys": lambda mapping: (list(mapping.items()), list(mapping)),
    }


def names() -> dict[str, Any]:
    checks = _assert, _assert_async, _check, _check_with, _check_tensor_all, _check_tensor_all_with
    others = _softmax_backward_data, _shape_as_tensor, _sample_dirichlet, get_device_module
    by_rank = "max min median mode sort topk kthvalue cummax cummin"
    return {
        **{function.__name__: function for function in (*checks, *others)},
        **{f"sym_{name}": getattr(builtins, name) for name in ("int", "float", "max", "min")},
        **{f"utils._pytree.{name}": value for name, value in _trees().items()},
        **{f"return_types.{name}": ValuesAndIndices for name in by_rank.split()},
        **{f"_C.{name}": getattr(refflow, name) for name in ("Generator", "Size", "device")},
        "_C.DisableTorchFunction": function_modes.DisableTorchFunction,
        "_C.DisableTorchFunctionSubclass": function_modes.DisableTorchFunctionSubclass,
        "_C._disabled_torch_function_impl": classmethod(function_modes.disabled),
        "_C._get_accelerator": lambda: current_accelerator() or refflow.device("cpu"),
        "_C._nn._parse_to": _parse_to,
        "_tensor.Tensor": Tensor,
        "accelerator.current_accelerator": current_accelerator,
        "accelerator.current_device_index": refflow.cuda.current_device,
        "accelerator.device_count": refflow.cuda.device_count,
        "accelerator.is_available": refflow.cuda.is_available,
        "accelerator.memory_allocated": refflow.cuda.memory_allocated,
        "accelerator.set_device_index": refflow.cuda.set_device,
        "accelerator.synchronize": refflow.cuda.synchronize,
        "backends.cpu.get_cpu_capability": _cpu_capability,
        "cpu.is_available": lambda: True,
        "cuda.default_generators": _DefaultGenerators(),
        "get_autocast_cpu_dtype": lambda: refflow.get_autocast_dtype("cpu"),
        "get_autocast_gpu_dtype": lambda: refflow.get_autocast_dtype("cuda"),
        "is_autocast_cpu_enabled": lambda: refflow.is_autocast_enabled("cpu"),
        "legacy_contiguous_format": refflow.contiguous_format,
        "nn.functional.Tensor": Tensor,
        "torch": refflow,
        "torch_version.TorchVersion": TorchVersion,
        "types.Device": refflow.device | str | int | None,
        "types.Number": dtypes.Number,
        "types._device": refflow.device,
        "types._dtype": dtypes.dtype,
        "types._size": Sequence[int],
        "version.hip": None,
    }


def _cpu_capability() -> str:
    """The widest vectors of this CPU. torchvision picks its way to resize bytes by them."""
    from numpy._core._multiarray_umath import __cpu_features__ as has

    return "AVX512" if has.get("AVX512_SKX") else "AVX2" if has.get("AVX2") else "DEFAULT"
